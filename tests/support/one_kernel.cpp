// one_kernel LIBRARY MEMORY OFFSET...: replays a kernel on three threads, on the bytes of a file.
// The file starts with its `Launch`, and each tensor lies at one of the offsets.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#define OPGRAFT_LANES 4
#include "replay.h"

int main(int count, char** arguments) {
  const int file = open(arguments[2], O_RDWR);
  char* memory = static_cast<char*>(
      mmap(nullptr, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
  *reinterpret_cast<opgraft::ParallelFor*>(memory) = team_parallel_for;
  std::vector<opgraft::Address> addresses;
  for (int i = 3; i < count; ++i) addresses.push_back({0, std::atoll(arguments[i])});
  opgraft::Kernel kernel{nullptr, memory, addresses.data(), nullptr, count - 3, 0, 0};
  kernel.entry = decltype(kernel.entry)(dlsym(dlopen(arguments[1], RTLD_NOW), "run"));
  return replay(&kernel, 1, &memory, a_thread_each, 3);
}
