// The slots of the cache groups after the first, which core/step/inputs.py specifies.
#include "kernels.h"

namespace core {

void paged_slots(int32_t* slots, const int32_t* page_table, int64_t table_stride, const int32_t* rows,
                 const int32_t* query_starts, int32_t* context_lens, int64_t requests,
                 const int32_t* lengths, int64_t page_size, int64_t ratio) {
  for (int64_t request = 0; request < requests; request++) {
    const int32_t* pages = page_table + rows[request] * table_stride;
    for (int64_t i = query_starts[request], end = query_starts[request + 1]; i < end; i++) {
      int64_t length = lengths[request] - (end - 1 - i), entry = (length - 1) / ratio;
      slots[i] = length % ratio ? 0 : pages[entry / page_size] * page_size + entry % page_size;
    }
    context_lens[request] = lengths[request] / ratio;
  }
}

void state_slots(int32_t* slots, int32_t* initial_slots, const int32_t* page_table,
                 int64_t table_stride, const int32_t* rows, const int32_t* query_starts,
                 int64_t requests, const int32_t* lengths, bool verifying, int64_t page_size,
                 int64_t working) {
  for (int64_t request = 0; request < requests; request++) {
    const int32_t* columns = page_table + rows[request] * table_stride;
    auto slot_at = [&](int64_t length, bool needed) {
      int32_t checkpoint = length % page_size ? 0 : columns[working - 1 + length / page_size];
      return checkpoint || !needed ? checkpoint : columns[length % working];
    };
    int64_t first = query_starts[request], end = query_starts[request + 1];
    int64_t before = lengths[request] - (end - first);
    initial_slots[request] = before ? slot_at(before, true) : 0;
    for (int64_t i = first; i < end; i++)
      slots[i] = slot_at(before + i - first + 1, verifying || i == end - 1);
  }
}

}  // namespace core
