# The stand-in for NCCL: a small library to preload, and the engine that it loads from beside itself.

add_library(yali_preload MODULE preload.cpp)
target_compile_features(yali_preload PRIVATE cxx_std_20)
# Its dlsym needs the tail call, whatever the build type.
target_compile_options(yali_preload PRIVATE -O2 -fno-exceptions -fvisibility=hidden -Wall -Wextra)
# Loading the system's C++ library first would break programs that bring a newer one.
target_link_options(yali_preload PRIVATE -static-libstdc++ -Wl,--as-needed,--no-undefined)
target_link_libraries(yali_preload PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

if(NOT YALI_NCCL)
  return()
endif()

set(YALI_KERNELS_OBJECT "$ENV{YALI_KERNELS_OBJECT}" CACHE FILEPATH "Kernels that have been compiled already")
if(YALI_KERNELS_OBJECT)
  set(kernels ${YALI_KERNELS_OBJECT})
else()
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES 80-real 90-real 100 120-real) # code for x.0 runs on every x.y
  endif()
  enable_language(CUDA)
  set(CMAKE_CUDA_RUNTIME_LIBRARY None)
  set(kernels kernels.cu)
endif()
find_package(CUDAToolkit REQUIRED)

add_library(yali_engine MODULE engine.cpp ${kernels})
target_compile_options(yali_engine PRIVATE -O2 $<$<COMPILE_LANGUAGE:CUDA>:--threads=0>)
set_target_properties(yali_engine PROPERTIES CXX_VISIBILITY_PRESET hidden CUDA_VISIBILITY_PRESET hidden)
target_link_libraries(yali_engine PRIVATE yali::yali CUDA::cudart_static)
# Unused parts of the C++ library would ask for a newer glibc than the rest.
target_link_options(yali_engine PRIVATE -static-libstdc++
                    LINKER:--gc-sections,--no-undefined,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/engine.map)

# For `yali status`, which must start at once.
add_library(yali_status MODULE ../status/status.cpp)
target_compile_options(yali_status PRIVATE -O1 -fvisibility=hidden)
target_link_libraries(yali_status PRIVATE yali::yali)
target_link_options(yali_status PRIVATE -static-libstdc++ LINKER:--gc-sections,--no-undefined,--exclude-libs,ALL)

install(TARGETS yali_preload yali_engine yali_status LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR} COMPONENT nccl)
