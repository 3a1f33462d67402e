// Any layout, one word at a time, in the destination's order.
#include "hexagon/planes.h"

#define COPY_WORDS(Word) FOR_EACH_ELEMENT(move, *(Word*)to = *(const Word*)from)

void bl_general_copy(const BlMove* move, uint32_t word_bytes) {
  if (word_bytes == 8) COPY_WORDS(uint64_t);
  if (word_bytes == 4) COPY_WORDS(uint32_t);
  if (word_bytes == 2) COPY_WORDS(uint16_t);
  if (word_bytes == 1) COPY_WORDS(uint8_t);
}
