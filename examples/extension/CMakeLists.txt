# cmake -B build -Dpackcall_DIR="$(packcall config --cmakedir)" && cmake --build build
cmake_minimum_required(VERSION 3.16)
project(imaging CXX)

find_package(packcall CONFIG REQUIRED)
add_library(imaging MODULE imaging.cpp)
target_link_libraries(imaging PRIVATE packcall::packcall)
