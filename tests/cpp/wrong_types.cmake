execute_process(COMMAND ${COMPILER} -std=c++20 -fsyntax-only -I${INCLUDE} -DMISUSE ${CMAKE_CURRENT_LIST_DIR}/wrong_types.cpp
                ERROR_VARIABLE errors)
foreach(expected IN ITEMS "different element types" "recv buffer is const" "can be reduced" "a buffer is a pointer")
  string(REGEX MATCHALL "error: [^\n]*yali: [^\n]*${expected}" found "${errors}")
  list(LENGTH found times)
  if(NOT times EQUAL 1)
    message(FATAL_ERROR "Expected one error that says \"${expected}\":\n${errors}")
  endif()
endforeach()
