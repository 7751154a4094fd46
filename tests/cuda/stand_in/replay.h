// A program that repeats recorded launches of one kernel, so that the sanitizers can watch them. It reads, as 64-bit
// words: the grid, the block, the number of arguments, and for each its value, then the size of the memory that it
// points into (0 if it is no pointer) and, if there is any, the offset into it and its bytes.
#include <stdio.h>
#include <stdlib.h>

static unsigned long read_word() {
  unsigned long word = 0;
  return fread(&word, sizeof word, 1, stdin) ? word : 0;
}

int main() {
  while (const unsigned across = read_word()) {
    const unsigned down = read_word(), threads = read_word(), n_arguments = read_word();
    unsigned long arguments[32];
    char* memory[32] = {};
    for (unsigned i = 0; i < n_arguments; i++) {
      arguments[i] = read_word();
      if (const unsigned long size = read_word()) {
        memory[i] = static_cast<char*>(malloc(size));
        arguments[i] = reinterpret_cast<unsigned long>(memory[i] + read_word());
        if (!fread(memory[i], size, 1, stdin)) return 2;
      }
    }
    if (!launch(across, down, threads, arguments)) return 3;
    for (char* bytes : memory) free(bytes);
  }
}
