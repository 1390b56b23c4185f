// Prints Open MPI's median milliseconds for an in-place float32 allreduce: mpi_peer BYTES CALLS.

#include <mpi.h>

#include <algorithm>
#include <cstdio>
#include <string>
#include <vector>

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  std::vector<float> values(std::stol(argv[1]) / sizeof(float), 0.0F);
  std::vector<double> seconds(std::stol(argv[2]) + 2);
  for (double& each : seconds) {
    MPI_Barrier(MPI_COMM_WORLD);
    const double start = MPI_Wtime();
    MPI_Allreduce(MPI_IN_PLACE, values.data(), static_cast<int>(values.size()), MPI_FLOAT, MPI_SUM,
                  MPI_COMM_WORLD);
    each = MPI_Wtime() - start;
  }
  MPI_Allreduce(MPI_IN_PLACE, seconds.data(), static_cast<int>(seconds.size()), MPI_DOUBLE, MPI_MAX,
                MPI_COMM_WORLD);
  std::sort(seconds.begin() + 2, seconds.end());
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  if (rank == 0) std::printf("%g\n", 1e3 * seconds[1 + seconds.size() / 2]);
  MPI_Finalize();
}
