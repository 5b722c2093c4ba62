// What a kernel built for the CPU may ask of the emulator.
#pragma once

struct Coordinate {
  unsigned x;
};
extern Coordinate threadIdx, blockIdx;

namespace machine {
void check_access(const char* address, int bytes, bool writing);
void pass_dependency_wait();
void sync_block();
unsigned shuffle_xor(unsigned word, int mask);
char* static_shared(const void* key, unsigned long bytes);
char* dynamic_shared();
void start_copy(char* shared, const char* global, int bytes);
void end_copy_group();
void wait_for_copies(unsigned pending);
void pause();
void note_progress();
void cluster_arrive();
void cluster_wait();
void mailbox_open(void* mailbox);
void mailbox_send(void* mailbox, unsigned rank, void* slot, unsigned word);
void mailbox_expect(void* mailbox, unsigned bytes);
void mailbox_wait(void* mailbox, unsigned delivery);
[[noreturn]] void fail(const char* message);
}  // namespace machine
