# A user's project: two files that include the installed headers, and nothing but a C++ compiler.
cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES CXX)
find_package(yali REQUIRED)
add_executable(consumer main.cpp other.cpp)
target_link_libraries(consumer PRIVATE yali::yali)
