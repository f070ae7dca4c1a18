#   cmake -S . -B build -Dpackcall_DIR="$(packcall config --cmakedir)"
#   cmake --build build
#   build/pipeline model.tflite
cmake_minimum_required(VERSION 3.16)
project(pipeline CXX)

find_package(packcall CONFIG REQUIRED)

add_executable(pipeline pipeline.cpp)
target_link_libraries(pipeline PRIVATE packcall::packcall)
