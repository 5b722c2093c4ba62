// What a kernel built for the CPU may ask of the emulator.
#pragma once

struct Coordinate {
  unsigned x;
};
extern Coordinate threadIdx, blockIdx;

namespace machine {
void check_access(const char* address, int bytes, bool writing);
void check_range(const char* address, int bytes);
void pdl_wait();
void sync_block();
unsigned shuffle_xor(unsigned word, int mask);
const unsigned* gather(const unsigned* four_words);  // gives those of all the warp's lanes
char* static_shared(const void* key, unsigned long bytes);
char* dynamic_shared();
void cp_async(char* shared, const char* global, int bytes);
void cp_async_commit();
void cp_async_wait(unsigned pending);
void pause();
void note_progress();
void cluster_arrive();
void cluster_wait();
void mbarrier_init(void* mbarrier);
void st_async(void* mbarrier, unsigned rank, void* slot, unsigned word);
void mbarrier_expect_tx(void* mbarrier, unsigned bytes);
void mbarrier_wait(void* mbarrier, unsigned phase);
[[noreturn]] void fail(const char* message);
}  // namespace machine
