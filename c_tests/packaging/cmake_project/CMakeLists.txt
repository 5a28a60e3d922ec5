# A project that uses Photon as docs/installing.md says.
cmake_minimum_required(VERSION 3.13)
project(meet C)

find_package(Photon 1.1 REQUIRED)
# Each part of a large project may ask for it.
find_package(Photon REQUIRED)

add_executable(shared meet.c)
target_link_libraries(shared PRIVATE Photon::photon)

add_executable(static meet.c)
target_link_libraries(static PRIVATE Photon::photon_static)

enable_testing()
foreach(program shared static)
  add_test(NAME ${program} COMMAND Photon::photon-run -n 2 $<TARGET_FILE:${program}>)
  set_tests_properties(${program} PROPERTIES PASS_REGULAR_EXPRESSION "2 ranks have met")
endforeach()
