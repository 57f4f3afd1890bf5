// The primitives through which threads meet.
#include "grid.h"
#include "mma_layout.h"

using namespace emulator;
using namespace fastrnn::cuda;

namespace {

Thread& self() { return *grid->running; }

// Waits for all 32 lanes. The last to come calls combine(offers), which reads and answers them.
template <class Offer, class Combine>
void meet_warp(Offer& offer, Combine combine) {
  static const char operation = 0;
  Warp& warp = self().block->warps[self().index / kWarp];
  if (!warp.waiters.empty() && warp.operation != &operation) grid->fault("a warp has diverged");
  warp.operation = &operation;
  self().offer = &offer;
  if (warp.waiters.size() < kWarp - 1) return grid->wait_in(warp.waiters);

  Offer* offers[kWarp];
  offers[self().index % kWarp] = &offer;
  for (const Thread* lane : warp.waiters) offers[lane->index % kWarp] = (Offer*)lane->offer;
  combine(offers);
  grid->wake(warp.waiters);
}

float tf32_element(const std::uint32_t* words, int i) {
  return bits_as<float>(words[i] & ~0x1FFFu);
}

float bf16_element(const std::uint32_t* words, int i) {
  return bits_as<float>(words[i / 2] >> 16 * (i % 2) << 16);
}

float fp16_element(const std::uint32_t* words, int i) {
  return from_half({std::uint16_t(words[i / 2] >> 16 * (i % 2))});
}

template <int kPerWord, float (*element)(const std::uint32_t*, int)>
void mma(Floats& sums, const Words& a, std::uint32_t b0, std::uint32_t b1) {
  struct Offer {
    Floats& sums;
    Words a;
    std::uint32_t b[2];
  } offer{sums, a, {b0, b1}};

  meet_warp(offer, [](Offer** lanes) {
    float left[16][8 * kPerWord], right[8 * kPerWord][8], product[16][8] = {};
    for (int lane = 0; lane < kWarp; ++lane) {
      for (int i = 0; i < 4 * kPerWord; ++i) {
        const auto [row, column] = a_element<kPerWord>(lane, i);
        left[row][column] = element(lanes[lane]->a.values, i);
      }
      for (int i = 0; i < 2 * kPerWord; ++i) {
        const auto [row, column] = b_element<kPerWord>(lane, i);
        right[row][column] = element(lanes[lane]->b, i);
      }
    }
    for (int m = 0; m < 16; ++m) {
      for (int k = 0; k < 8 * kPerWord; ++k) {
        for (int n = 0; n < 8; ++n) product[m][n] += left[m][k] * right[k][n];
      }
    }
    for (int lane = 0; lane < kWarp; ++lane) {
      for (int i = 0; i < 4; ++i) {
        const auto [row, column] = sum_element(lane, i);
        lanes[lane]->sums[i] += product[row][column];
      }
    }
  });
}

void check_global(const void* address, std::size_t bytes) {
  if (!is_device_memory(address, bytes)) grid->fault("an address is not in global memory");
  check_access(address, bytes, bytes, false);
}

void require_ampere() {
  if (runtime::machine(0).capability < 80) grid->fault("this GPU has no such mma");
}

Index cluster_threads() {
  if (grid->shape.cluster == 1) grid->fault("a cluster operation outside a cluster");
  return grid->shape.cluster * grid->shape.threads;
}

template <class T>
T& in_block(Block& block, int address) {
  const int offset = address - kSharedBase;
  if (offset < 0 || offset + int(sizeof(T)) > grid->shape.shared_bytes || offset % sizeof(T))
    grid->fault("not an aligned place in shared memory");
  return *reinterpret_cast<T*>(reinterpret_cast<char*>(block.shared.data()) + offset);
}

std::uintptr_t vector_of(const void* address) { return std::uintptr_t(address) / sizeof(Words); }

void spin(const void* watched) { grid->wait_in(grid->spinners[vector_of(watched)]); }

void wake_spinners(const void* changed) {
  if (auto waiting = grid->spinners.extract(vector_of(changed))) grid->wake(waiting.mapped());
}

struct Inbox {
  std::int32_t missing_bytes;
  std::uint16_t is_expecting, parity;

  static Inbox& of(Block& block, int address) {
    Inbox& inbox = in_block<Inbox>(block, address);
    if (inbox.parity > 1) grid->fault("an inbox is not open");
    return inbox;
  }

  void end_phase_if_complete() {
    if (!is_expecting || missing_bytes) return;
    *this = {0, false, !parity};
    wake_spinners(this);
  }
};

}  // namespace

std::uint64_t emulator::shuffle_bits(std::uint64_t bits, int mask) {
  struct Offer {
    std::uint64_t given, taken;
    int mask;
  } offer{bits, 0, mask};
  meet_warp(offer, [](Offer** lanes) {
    for (int i = 0; i < kWarp; ++i) lanes[i]->taken = lanes[(i ^ lanes[i]->mask) % kWarp]->given;
  });
  return offer.taken;
}

namespace fastrnn::cuda {

int thread_index() { return self().index; }
int block_index() { return self().block->index; }
int block_threads() { return grid->shape.threads; }
char* shared_memory() { return reinterpret_cast<char*>(self().block->shared.data()); }
void trap() { grid->fault("trap"); }

void sync_block() {
  Waiters& waiters = self().block->waiters;
  int(waiters.size()) + 1 < block_threads() ? grid->wait_in(waiters) : grid->wake(waiters);
}

void sync_warp() {
  char offer;
  meet_warp(offer, [](char**) {});
}

void sync_cluster() {
  Waiters& waiters = grid->cluster_waiters;
  Index(waiters.size()) + 1 < cluster_threads() ? grid->wait_in(waiters) : grid->wake(waiters);
  self().has_sent = false;
}

void open_inbox(int inbox) { in_block<Inbox>(*self().block, inbox) = {}; }

void expect_bytes(int address, int bytes) {
  Inbox& inbox = Inbox::of(*self().block, address);
  if (inbox.is_expecting) grid->fault("bytes were expected twice in one phase");
  inbox.is_expecting = true;
  inbox.missing_bytes += bytes;
  inbox.end_phase_if_complete();
}

void await_inbox(int inbox, int parity) {
  for (const Inbox& own = Inbox::of(*self().block, inbox); own.parity == parity;) spin(&own);
}

// It lands at once, the worst for a peer that still reads there. One that reads too early meets a
// schedule in which the sender is late.
void send_to_peer(int rank, int address, const Words& vector, int inbox_address) {
  if (rank < 0 || rank >= cluster_threads() / block_threads()) grid->fault("there is no such peer");
  Block& peer = grid->blocks[rank];
  if (!peer.started || peer.ended == block_threads()) grid->fault("the peer is not running");
  in_block<Words>(peer, address) = vector;
  self().has_sent = true;
  Inbox& inbox = Inbox::of(peer, inbox_address);
  inbox.missing_bytes -= sizeof vector;
  inbox.end_phase_if_complete();
}

void post(std::uint32_t* to, std::uint32_t word) {
  check_global(to, sizeof *to);
  *to = word;
  wake_spinners(to);
}

// Readers may see a part of it.
void post(bool sends, Words* to, const Words& vector) {
  if (!sends) return;
  check_global(to, sizeof *to);
  for (int i : {2, 0, 3, 1}) post(&(*to)[i], vector[i]);
}

Words poll(const Words* from) {
  check_global(from, sizeof *from);
  return *from;
}

void idle_while(const Words* from, const Words& seen) {
  if (!memcmp(from, &seen, sizeof seen)) spin(from);
}

void prefetch(const void* address) { check_global(address, 1); }

std::uint32_t ballot(bool vote) {
  std::uint32_t offer = vote;
  meet_warp(offer, [](std::uint32_t** lanes) {
    std::uint32_t votes = 0;
    for (int i = 0; i < kWarp; ++i) votes |= *lanes[i] << i;
    for (int i = 0; i < kWarp; ++i) *lanes[i] = votes;
  });
  return offer;
}

void mma_tf32(Floats& sums, const Words& a, std::uint32_t b0, std::uint32_t b1) {
  require_ampere();
  mma<1, tf32_element>(sums, a, b0, b1);
}

void mma_bf16(Floats& sums, const Words& a, std::uint32_t b0, std::uint32_t b1) {
  require_ampere();
  mma<2, bf16_element>(sums, a, b0, b1);
}

void mma_fp16(Floats& sums, const Words& a, std::uint32_t b0, std::uint32_t b1) {
  mma<2, fp16_element>(sums, a, b0, b1);
}

}  // namespace fastrnn::cuda
