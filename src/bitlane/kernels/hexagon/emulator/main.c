// Runs kernels for the host. Tensors lie in a shared file. Each command on standard input is a Command, and is answered
// on standard output with the count of packets that its kernel executed. A fault goes to standard error, and ends it.
#include <stddef.h>

#include "hexagon/copies.h"
#include "hexagon/emulator/machine.h"

uint8_t vtcm[2 * VTCM_PAGE_BYTES] __attribute__((aligned(VTCM_PAGE_BYTES)));

enum { READ = 63, WRITE = 64, EXIT = 93, MMAP2 = 222 };
enum { STDIN, STDOUT, STDERR };
enum { PROT_READ_WRITE = 3, MAP_SHARED_FIXED = 0x11 };

static int32_t system_call(int32_t number, uintptr_t a, uintptr_t b, uintptr_t c, uintptr_t d, uintptr_t e) {
  register uintptr_t r0 __asm__("r0") = a, r1 __asm__("r1") = b, r2 __asm__("r2") = c, r3 __asm__("r3") = d;
  register uintptr_t r4 __asm__("r4") = e, r5 __asm__("r5") = 0, r6 __asm__("r6") = number;
  __asm__ volatile("trap0(#1)" : "+r"(r0) : "r"(r1), "r"(r2), "r"(r3), "r"(r4), "r"(r5), "r"(r6) : "memory");
  return r0;
}

void require(bool rule, const char* fault) {
  if (rule) return;
  uint32_t length = 0;
  while (fault[length]) ++length;
  system_call(WRITE, STDERR, (uintptr_t)fault, length, 0, 0);
  system_call(EXIT, 1, 0, 0, 0, 0);
}

// The program ends when the host closes the pipe.
static void receive(void* to, uint32_t bytes) {
  for (int32_t got; bytes; bytes -= got, to = (uint8_t*)to + got)
    if ((got = system_call(READ, STDIN, (uintptr_t)to, bytes, 0, 0)) <= 0) system_call(EXIT, 0, 0, 0, 0, 0);
}

enum { DMA_COPY, GENERAL_COPY, CONVERT, SHORT_ROWS };

// After a word that gives its length in bytes.
typedef struct {
  uint32_t kernel;
  union {
    struct {
      BlMove move;
      uint32_t options[2];
    };
    BlShortRows short_rows;
  };
} Command;

static void run(const Command* command) {
  switch (command->kernel) {
    case DMA_COPY:
      return bl_dma_copy(&command->move);
    case GENERAL_COPY:
      return bl_general_copy(&command->move, command->options[0]);
    case CONVERT:
      return bl_convert(&command->move, command->options[0], command->options[1]);
    case SHORT_ROWS:
      return bl_short_rows(&command->short_rows, vtcm);
  }
}

// The host's first word is the descriptor of the shared file.
void _start(void) {
  uint32_t file, length;
  receive(&file, sizeof file);
  const uintptr_t base = system_call(MMAP2, SHARED_BASE, SHARED_BYTES, PROT_READ_WRITE, MAP_SHARED_FIXED, file);
  require(base == SHARED_BASE, "shared memory cannot be mapped");
  for (Command command;;) {
    receive(&length, sizeof length);
    require(length <= sizeof command, "a command is too long");
    receive(&command, length);
    const uint32_t before = kernel_packets();
    run(&command);
    const uint32_t packets = kernel_packets() - before;
    require(!dma_running(), "a kernel returns before its DMA wait");
    require(!gathers_running(), "a kernel returns before a gather's sync");
    system_call(WRITE, STDOUT, (uintptr_t)&packets, sizeof packets, 0, 0);
  }
}

// The compiler counts on this being there.
void* memcpy(void* to, const void* from, size_t bytes) {
  size_t at = 0;
  if (((uintptr_t)to | (uintptr_t)from) % sizeof(uint32_t) == 0)
    for (; at + sizeof(uint32_t) <= bytes; at += sizeof(uint32_t))
      *(uint32_t*)((uint8_t*)to + at) = *(const uint32_t*)((const uint8_t*)from + at);
  for (; at < bytes; ++at) ((uint8_t*)to)[at] = ((const uint8_t*)from)[at];
  return to;
}
