// What halo.c and halo_mpi.c share: the grid, the stencil and the check. It does not communicate.
//
// Heat spreads through a periodic lattice of cubes with 64 cells a side. The next cube along every
// axis belongs to the next rank, so each rank holds one cube, and has a neighbour at all six faces.
#ifndef HALO_H
#define HALO_H

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { N = 64, SIDE = N + 2, CELLS = SIDE * SIDE * SIDE, FACES = 6, STEPS = 10 };

// A cube, with its halo at the indices 0 and N + 1. A rank has two: even steps read the first, and
// odd steps the second.
typedef double grid[CELLS];

// The distance between cells along each axis.
static const int PITCH[3] = {1, SIDE, SIDE * SIDE};

// Face 2 * axis is the lower one across that axis, and the next face is the upper one.
static inline int neighbour(int rank, int size, int face) {
  return (rank + (face % 2 ? 1 : size - 1)) % size;
}

// The place along its axis of a face, and of the neighbour's halo that it fills.
static inline int face_layer(int face) { return face % 2 ? N : 1; }
static inline int halo_layer(int face) { return face % 2 ? 0 : N + 1; }

// The distances between the cells of a face, along its rows and from one row to the next.
static inline int cell_pitch(int face) { return PITCH[face / 2 == 0 ? 1 : 0]; }
static inline int row_pitch(int face) { return PITCH[face / 2 == 2 ? 1 : 2]; }

// The index of the first cell of a layer that is parallel to a face.
static inline int first_cell(int face, int layer) {
  return layer * PITCH[face / 2] + cell_pitch(face) + row_pitch(face);
}

static inline void heat(grid cube, int rank) {
  for (int i = 0; i < CELLS; i++) cube[i] = (i * 17 + rank * 31) % 101;
}

static inline void relax(const grid from, grid to) {
  const int y = PITCH[1], z = PITCH[2];
  for (int plane = 1; plane <= N; plane++)
    for (int row = 1; row <= N; row++)
      for (int i = plane * z + row * y + 1, end = i + N; i < end; i++)
        to[i] = (from[i - 1] + from[i + 1] + from[i - y] + from[i + y] + from[i - z] + from[i + z]) / 6;
}

// Compares this rank's cube, halo and all, with a run of every rank's in this one process.
static inline int check_against_serial_run(const grid ours, int rank, int size) {
  grid *cubes = (grid *)calloc(2 * size, sizeof(grid));
  if (!cubes) return perror("calloc"), EXIT_FAILURE;
  for (int r = 0; r < size; r++) heat(cubes[2 * r], r);
  for (int step = 0; step < STEPS; step++) {
    for (int r = 0; r < size; r++)
      for (int face = 0; face < FACES; face++) {
        double *from = cubes[2 * r + step % 2], *to = cubes[2 * neighbour(r, size, face) + step % 2];
        for (int i = 0; i < N * N; i++) {
          const int at = i / N * row_pitch(face) + i % N * cell_pitch(face);
          to[first_cell(face, halo_layer(face)) + at] = from[first_cell(face, face_layer(face)) + at];
        }
      }
    for (int r = 0; r < size; r++) relax(cubes[2 * r + step % 2], cubes[2 * r + (step + 1) % 2]);
  }
  const int is_equal = memcmp(ours, cubes[2 * rank + STEPS % 2], sizeof(grid)) == 0;
  free(cubes);
  printf("After %d steps, the cube of rank %d %s the serial run.\n", STEPS, rank,
         is_equal ? "equals" : "differs from");
  return is_equal ? EXIT_SUCCESS : EXIT_FAILURE;
}

#endif
