// Runs a grid on the CPU, a cluster at a time (a cooperative grid all at once), with a fibre for
// each thread.
//
// Each warp runs as far as it can before the next starts, in an order that alternates, and shared
// memory starts as NaN. So a missing barrier reads poison instead of a lucky value.
#include "machine.h"

#include <setjmp.h>
#include <ucontext.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <vector>

Coordinate threadIdx, blockIdx;

namespace {

constexpr size_t STACK_BYTES = 64 << 10, STATIC_SHARED_BYTES = 48 << 10;
constexpr char POISON = char(0xff);

struct Span {
  const char *low, *high;
  int64_t writable;
};

struct Copy {
  char* to;
  const char* from;
  int bytes;
  unsigned group;
};

struct Mbarrier {
  unsigned phase = 0;
  int64_t missing = 0;
  bool expecting = false;
};

struct Barrier {
  unsigned waiting = 0, passed = 0;
};

struct Warp {
  Barrier barrier;
  unsigned words[2][32], fours[2][32][4];
};

struct Block {
  unsigned index, running;
  Barrier barrier;
  std::vector<Warp> warps;
  std::vector<char> shared;
  std::map<size_t, Mbarrier> mbarriers;
};

struct Fibre {
  jmp_buf context;
  bool started = false, done, may_access, joined_cluster;
  unsigned thread;
  Block* block;
  std::deque<Copy> copies;
  unsigned copy_groups = 0;
};

struct Launch {
  void (*entry)(const void*);
  const void* arguments;
  const Span* spans;
  int span_count;
  unsigned threads, cluster_arrivals;
  std::vector<Block> blocks;
  std::map<const void*, size_t> static_offsets;
  size_t static_bytes;
  const char* error;
  bool progressed;
} launch;

std::deque<Fibre> fibres;
Fibre* current;
jmp_buf scheduler;

void yield() {
  if (!_setjmp(current->context)) _longjmp(scheduler, 1);
}

template <class Condition>
void wait_until(Condition condition) {
  while (!condition()) yield();
  launch.progressed = true;
}

void fibre_main() {
  for (;;) {
    launch.entry(launch.arguments);
    if (!current->may_access) machine::fail("a thread ended before the PDL wait");
    current->done = launch.progressed = true;
    --current->block->running;
    yield();
  }
}

void resume(Fibre& fibre) {
  current = &fibre;
  threadIdx.x = fibre.thread, blockIdx.x = fibre.block->index;
  if (_setjmp(scheduler)) return;
  if (fibre.started) _longjmp(fibre.context, 1);
  static std::map<Fibre*, char*> stacks;
  char*& stack = stacks[&fibre];
  if (!stack) stack = static_cast<char*>(malloc(STACK_BYTES));
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack = {stack, 0, STACK_BYTES};
  makecontext(&start, fibre_main, 0);
  fibre.started = true;
  setcontext(&start);
}

void meet(Barrier& barrier, unsigned members) {
  const unsigned passed = barrier.passed;
  launch.progressed = true;
  if (++barrier.waiting == members) barrier = {0, passed + 1};
  wait_until([&] { return barrier.passed != passed; });
}

size_t shared_offset(const void* address) {
  return static_cast<const char*>(address) - current->block->shared.data();
}

Mbarrier& mbarrier_in(Block& block, const void* address) {
  const auto found = block.mbarriers.find(shared_offset(address));
  if (found == block.mbarriers.end())
    machine::fail("an mbarrier was used before it was initialised");
  return found->second;
}

void count_bytes(Mbarrier& mbarrier, int64_t bytes) {
  mbarrier.missing += bytes;
  if (mbarrier.expecting && mbarrier.missing == 0) mbarrier = {mbarrier.phase + 1};
  launch.progressed = true;
}

void run_cluster(bool backwards) {
  const unsigned count = launch.threads * launch.blocks.size();
  for (bool busy = true; busy && !launch.error;) {
    bool any_progress = busy = false;
    for (unsigned first = 0; first < count; first += 32) {
      do {
        launch.progressed = false;
        for (unsigned i = first; i < first + 32 && !launch.error; ++i) {
          Fibre& fibre = fibres[backwards ? count - 1 - i : i];
          if (!fibre.done) resume(fibre);
        }
        any_progress |= launch.progressed;
      } while (launch.progressed);
    }
    for (const Block& block : launch.blocks) busy |= block.running > 0;
    if (busy && !any_progress && !launch.error)
      launch.error = "deadlock: a barrier is never complete";
  }
}

}  // namespace

namespace machine {

void fail(const char* message) {
  launch.error = message;
  _longjmp(scheduler, 1);
}

static void check_bounds(const char* address, int bytes, bool writing) {
  for (const Span* span = launch.spans; span < launch.spans + launch.span_count; ++span)
    if (span->low <= address && address + bytes <= span->high && (span->writable || !writing))
      return;
  fail(writing ? "write outside the results" : "read out of bounds");
}

void check_access(const char* address, int bytes, bool writing) {
  if (!current->may_access) fail("global memory was used before the PDL wait");
  if (reinterpret_cast<uintptr_t>(address) % bytes) fail("misaligned global access");
  check_bounds(address, bytes, writing);
}

void check_range(const char* address, int bytes) {
  if ((reinterpret_cast<uintptr_t>(address) | bytes) % 16) fail("misaligned prefetch");
  check_bounds(address, bytes, false);
}

void pdl_wait() { current->may_access = true; }

void sync_block() { meet(current->block->barrier, launch.threads); }

unsigned shuffle_xor(unsigned word, int mask) {
  Warp& warp = current->block->warps[current->thread / 32];
  unsigned* words = warp.words[warp.barrier.passed % 2];
  words[current->thread % 32] = word;
  meet(warp.barrier, 32);
  return words[(current->thread % 32) ^ mask];
}

const unsigned* gather(const unsigned* four_words) {
  Warp& warp = current->block->warps[current->thread / 32];
  auto* fours = warp.fours[warp.barrier.passed % 2];
  memcpy(fours[current->thread % 32], four_words, sizeof fours[0]);
  meet(warp.barrier, 32);
  return fours[0];
}

char* static_shared(const void* key, unsigned long bytes) {
  const auto [entry, added] = launch.static_offsets.try_emplace(key, launch.static_bytes);
  if (added) launch.static_bytes += (bytes + 15) / 16 * 16;
  if (launch.static_bytes > STATIC_SHARED_BYTES) fail("too much static shared memory");
  return current->block->shared.data() + entry->second;
}

char* dynamic_shared() { return current->block->shared.data() + STATIC_SHARED_BYTES; }

void cp_async(char* shared, const char* global, int bytes) {
  check_access(global, bytes, false);
  const size_t offset = shared_offset(shared);
  if (offset % bytes || offset < STATIC_SHARED_BYTES ||
      offset + bytes > current->block->shared.size())
    fail("a copy to shared memory is misaligned or out of bounds");
  memset(shared, POISON, bytes);
  current->copies.push_back({shared, global, bytes, current->copy_groups});
}

void cp_async_commit() { ++current->copy_groups; }

void cp_async_wait(unsigned pending) {
  auto& copies = current->copies;
  for (; !copies.empty() && copies[0].group + pending < current->copy_groups; copies.pop_front())
    memcpy(copies[0].to, copies[0].from, copies[0].bytes);
}

void pause() { yield(); }

void note_progress() { launch.progressed = true; }

void cluster_arrive() { ++launch.cluster_arrivals, launch.progressed = true; }

void cluster_wait() {
  wait_until([] { return launch.cluster_arrivals == launch.threads * launch.blocks.size(); });
  current->joined_cluster = true;
}

void mbarrier_init(void* mbarrier) { current->block->mbarriers[shared_offset(mbarrier)] = {}; }

void st_async(void* mbarrier, unsigned rank, void* slot, unsigned word) {
  if (!current->joined_cluster) fail("a block sent before its cluster had started");
  if (rank >= launch.blocks.size()) fail("a block sent beyond its cluster");
  Block& target = launch.blocks[rank];
  if (target.running == 0) fail("a block sent to one that has ended");
  memcpy(target.shared.data() + shared_offset(slot), &word, sizeof word);
  count_bytes(mbarrier_in(target, mbarrier), -int64_t(sizeof word));
}

void mbarrier_expect_tx(void* address, unsigned bytes) {
  Mbarrier& mbarrier = mbarrier_in(*current->block, address);
  mbarrier.expecting = true;
  count_bytes(mbarrier, bytes);
}

void mbarrier_wait(void* address, unsigned phase) {
  const Mbarrier& mbarrier = mbarrier_in(*current->block, address);
  wait_until([&] { return mbarrier.phase % 2 != phase % 2; });
}

}  // namespace machine

// Returns null, or what went wrong.
extern "C" const char* run_grid(void (*entry)(const void*), const void* arguments, unsigned blocks,
                                unsigned threads, unsigned cluster, unsigned shared_bytes,
                                const Span* spans, int span_count) {
  if (!blocks || blocks % cluster || threads % 32 || threads > 1024) return "impossible launch";
  launch = {entry, arguments, spans, span_count, threads};
  launch.blocks.resize(cluster);
  if (fibres.size() < threads * cluster) fibres.resize(threads * cluster);
  for (unsigned first = 0; first < blocks && !launch.error; first += cluster) {
    launch.cluster_arrivals = 0;
    for (unsigned rank = 0; rank < cluster; ++rank) {
      Block& block = launch.blocks[rank];
      block.index = first + rank, block.running = threads, block.barrier = {};
      block.warps.assign(threads / 32, {});
      block.shared.assign(STATIC_SHARED_BYTES + shared_bytes, POISON);
      block.mbarriers.clear();
      for (unsigned thread = 0; thread < threads; ++thread) {
        Fibre& fibre = fibres[rank * threads + thread];
        fibre.done = fibre.may_access = fibre.joined_cluster = false;
        fibre.thread = thread, fibre.block = &block;
        fibre.copies.clear();
      }
    }
    run_cluster(first / cluster % 2);
  }
  if (launch.error)
    for (Fibre& fibre : fibres) fibre.started = false;
  return launch.error;
}
