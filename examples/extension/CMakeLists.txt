# cmake -B build -Dpackcall_DIR="$(packcall config --cmakedir)" && cmake --build build
cmake_minimum_required(VERSION 3.16)
project(imaging CXX)

find_package(packcall CONFIG REQUIRED)
add_library(imaging MODULE imaging.cpp)
set_target_properties(imaging PROPERTIES CXX_VISIBILITY_PRESET hidden)
target_link_libraries(imaging PRIVATE packcall::packcall)
