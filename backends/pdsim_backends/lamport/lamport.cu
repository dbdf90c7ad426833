// Lamport one-shot and two-shot all-reduce, with the layout and steps of
// pdsim/protocols/lamport.py. A slot is one packet of a rank's buffers.
//
// Every spin is bounded. The first thread of a rank to give up reports where, and that rank's later
// kernels return at once. With FORCED, each access first waits for its turn in a timetable.

#include "ptx.cuh"
#include "packets.cuh"

struct Round {
  u32 buffer, dirty_slots[2];
};

struct Control {
  u32 buffer, dirty_slots[2], arrivals;
  u32 calls, gave_up, unused[2];
};

struct Report {
  u32 gave_up, call, buffer, slot, source, words[4];
};

// Mirrored by Arguments in launch.py.
struct Arguments {
  Packet* buffers[16];  // by rank
  const Packet* input;
  Packet* output;
  Control* control;
  Report* report;    // in host memory
  const u32* turns;  // this call's timetable
  u64 start_ns, turn_ns, timeout_ns;
  u32 rank, packets, buffer_slots, total_slots, repeats;
  Round host_round;
};

constexpr u32 NO_SLOT = ~0u;  // in a report: the wait was for the rank's own blocks
constexpr u32 MOST_FORCED_BLOCKS = 8;
constexpr u32 SPINS_PER_CLOCK_READ = 64;

struct Patience {
  u32 spins = 0;
  u64 since_ns = 0;

  __device__ __forceinline__ bool spent(u64 timeout_ns) {
    if (++spins % SPINS_PER_CLOCK_READ) return false;
    if (!since_ns) since_ns = now_ns();
    return now_ns() - since_ns > timeout_ns;
  }
};

// One thread's view of one call.
struct Call {
  const Arguments& a;
  Round round;
  u32 number;
  u32 earlier;         // blocks that arrived before this one
  Packet first_input;  // loaded beside the control words, so that the two latencies overlap

  // Lanes of a warp reconverge, which would spoil a timetable: there, a warp has one worker.
  __device__ __forceinline__ u32 first() const {
    if (!FORCED) return blockIdx.x * blockDim.x + threadIdx.x;
    return threadIdx.x % WARP_THREADS ? 1u << 24 : threadIdx.x / WARP_THREADS * gridDim.x + blockIdx.x;
  }
  __device__ __forceinline__ u32 stride() const {
    return gridDim.x * (FORCED ? blockDim.x / WARP_THREADS : blockDim.x);
  }
  __device__ __forceinline__ u64 start_of(u32 buffer) const { return u64(buffer) * a.buffer_slots; }

  __device__ __forceinline__ Packet input(u32 p) const {
    return p == first() ? first_input : a.input[p];
  }

  // The timetable has a turn for each word of these rows, laid out as in timetable.py: pushes to
  // each rank, clears, polls. Then come each block's start and the advance.
  __device__ __forceinline__ u64 entry(u32 row, u64 slot) const {
    return (u64(row) * a.total_slots + slot) * 4;
  }
  __device__ __forceinline__ bool is_due(u64 index) const {
    return now_ns() >= a.start_ns + a.turns[index] * a.turn_ns;
  }
  __device__ __forceinline__ void await_turn(u64 index) const {
    while (FORCED && !is_due(index)) {
    }
  }

  // To ranks `from` up to `to`. A forced store goes word by word, each at its own time.
  __device__ __forceinline__ void store(u32 from, u32 to, u32 row, u64 slot, const Packet& p) const {
    if (!FORCED) {
#pragma unroll
      for (u32 rank = from; rank < to; ++rank) store_volatile(a.buffers[rank] + slot, p);
      return;
    }
    const u32 words = 4 * (to - from);
    for (u64 left = ~0ull >> (64 - words); left;)
      for (u32 i = 0; i < words; ++i)
        if (left >> i & 1 && is_due(entry(row + i / 4, slot) + i % 4)) {
          *(volatile u32*)&a.buffers[from + i / 4][slot].word[i % 4] = p.word[i % 4];
          left ^= 1ull << i;
        }
  }

  __device__ __forceinline__ void push(u32 from, u32 to, u32 slot, const Packet& packet) const {
    store(from, to, from, start_of(round.buffer) + slot, sanitize(packet));
  }

  __device__ __forceinline__ void clear(u64 slot) const {
    store(a.rank, a.rank + 1, RANKS, slot, sentinel_packet());
  }

  __device__ __forceinline__ void clear_dirty(u32 stage) const {
    const u32 dirty = (round.buffer + BUFFERS - 1) % BUFFERS;
    const u64 start = start_of(dirty) + stage * (a.buffer_slots / 2);
    for (u32 slot = first(); slot < round.dirty_slots[stage]; slot += stride()) clear(start + slot);
  }

  __device__ void give_up(u32 slot, u32 source, Packet seen) const {
    if (atomicExch(&a.control->gave_up, 1)) return;
    *a.report = {0, number, round.buffer, slot, source,
                 {seen.word[0], seen.word[1], seen.word[2], seen.word[3]}};
    __threadfence_system();
    *(volatile u32*)&a.report->gave_up = 1;
  }

  // Polls COUNT slots together, and leaves in `got` the very registers that passed the test.
  template <int COUNT>
  __device__ __forceinline__ bool spin(u32 slot, u32 step, u32 source, Packet* got) const {
    const u64 start = start_of(round.buffer) + slot;
    const Packet* own = a.buffers[a.rank] + start;
    for (Patience patience;;) {
      int missing = -1;
#pragma unroll
      for (int i = 0; i < COUNT; ++i) got[i] = load_volatile(own + i * step);
#pragma unroll
      for (int i = COUNT - 1; i >= 0; --i)
        if (!has_arrived(got[i])) missing = i;
      if (missing < 0) break;
      if (patience.spent(a.timeout_ns)) {
        give_up(slot + missing * step, source + missing, load_volatile(own + missing * step));
        return false;
      }
    }
#pragma unroll
    for (int i = 0; i < COUNT; ++i)
      if (SAME_CALL_CLEAR) clear(start + i * step);
    return true;
  }

  template <int COUNT>
  __device__ __forceinline__ bool receive(u32 slot, u32 step, u32 source, Packet* got) const {
    constexpr int TOGETHER = FORCED ? 1 : COUNT;
    for (int i = 0; i < COUNT; i += TOGETHER) {
      await_turn(entry(RANKS + 1, start_of(round.buffer) + slot + i * step));
      if (!spin<TOGETHER>(slot + i * step, step, source + i, got + i)) return false;
    }
    return true;
  }

  template <bool LOOPED>
  __device__ __forceinline__ bool one_shot() const {
    for (u32 p = first(); p < a.packets; p += stride())
      push(0, RANKS, a.rank * a.packets + p, LOOPED ? a.input[p] : input(p));
    clear_dirty(0);
    clear_dirty(1);
    // With no kernel boundary, this is what puts the clear before the next push.
    if (LOOPED) fence_device();
    for (u32 p = first(); p < a.packets; p += stride()) {
      Packet copies[RANKS];
      if (!receive<RANKS>(p, a.packets, 0, copies)) return false;
      a.output[p] = add(copies);
    }
    return true;
  }

  __device__ __forceinline__ bool two_shot() const {
    const u32 sums = a.buffer_slots / 2;
    for (u32 p = first(); p < a.packets; p += stride())
      push(p % RANKS, p % RANKS + 1, p - p % RANKS + a.rank, input(p));
    clear_dirty(0);
    for (u32 row = first(); row * RANKS + a.rank < a.packets; row += stride()) {
      Packet copies[RANKS];
      if (!receive<RANKS>(row * RANKS, 1, 0, copies)) return false;
      push(0, RANKS, sums + row * RANKS + a.rank, add(copies));
    }
    clear_dirty(1);
    for (u32 p = first(); p < a.packets; p += stride()) {
      Packet total;
      if (!receive<1>(sums + p, 0, p % RANKS, &total)) return false;
      a.output[p] = total;
    }
    return true;
  }

  __device__ __forceinline__ Round using_buffer(u32 buffer, bool two_shot) const {
    if (!two_shot) return {buffer, {RANKS * a.packets, 0}};
    return {buffer, {(a.packets + RANKS - 1) / RANKS * RANKS, a.packets}};
  }

  __device__ __forceinline__ void enter(Round recorded, bool two_shot) {
    round = CLEAR_CURRENT_EXTENT ? using_buffer(recorded.buffer, two_shot) : recorded;
    if (SAME_CALL_CLEAR) round = {recorded.buffer, {0, 0}};
  }

  __device__ __forceinline__ Round following(bool two_shot) const {
    return using_buffer((round.buffer + 1) % BUFFERS, two_shot);
  }

  __device__ __forceinline__ bool counts_arrivals() const { return ARRIVAL_COUNTER && gridDim.x > 1; }

  // False if an earlier call gave up.
  __device__ __forceinline__ bool begin(bool two_shot) {
    await_previous_kernel_and_trigger_next();
    await_turn(entry(RANKS + 2, 0) + blockIdx.x);
    if (first() < a.packets) first_input = load_volatile(a.input + first());
    const Packet state = load_volatile((const Packet*)a.control);
    const Packet health = load_volatile((const Packet*)a.control + 1);
    enter(HOST_ROUND ? a.host_round : Round{state.word[0], {state.word[1], state.word[2]}}, two_shot);
    number = health.word[0];
    const bool gave_up = __syncthreads_or(health.word[1]);
    // The compiler merges a plain add across the warp, which then waits for its result at once.
    if (counts_arrivals() && threadIdx.x == 0) earlier = atomicInc(&a.control->arrivals, gridDim.x);
    return !gave_up;
  }

  // The counter says that every block has read the old words, not that any has finished.
  __device__ __forceinline__ void advance(bool two_shot) const {
    // Any one block will do. A timetable's is the first, but the last has the least to wait for.
    if (blockIdx.x != (FORCED ? 0 : gridDim.x - 1) || threadIdx.x) return;
    await_turn(entry(RANKS + 2, 0) + MOST_FORCED_BLOCKS);
    const volatile u32* arrivals = &a.control->arrivals;
    for (Patience patience; counts_arrivals() && earlier < gridDim.x - 1 && *arrivals < gridDim.x;)
      if (patience.spent(a.timeout_ns)) return give_up(NO_SLOT, a.rank, {});
    const Round next = following(two_shot);
    a.control->calls = number + 1;
    store_volatile((Packet*)a.control, {{next.buffer, next.dirty_slots[0], next.dirty_slots[1], 0}});
  }
};

#define KERNEL extern "C" __global__ void __launch_bounds__(512, 1)

KERNEL one_shot(const __grid_constant__ Arguments arguments) {
  Call call{arguments};
  if (call.begin(false) && call.one_shot<false>()) call.advance(false);
}

KERNEL two_shot(const __grid_constant__ Arguments arguments) {
  Call call{arguments};
  if (call.begin(true) && call.two_shot()) call.advance(true);
}

// Many calls in one launch, to time the protocol without the launch. Safe only with one thread per
// packet and no other size before it, so that a thread clears exactly the slots that it polls.
KERNEL one_shot_looped(const __grid_constant__ Arguments arguments) {
  Call call{arguments};
  if (!call.begin(false)) return;
  for (u32 done = 1; call.one_shot<true>(); ++done, ++call.number) {
    if (done == arguments.repeats) return call.advance(false);
    call.enter(call.following(false), false);
  }
}

struct Fill {
  u32* words;
  u64 count, not_before_ns;
  u32 pattern;
};

KERNEL fill(const Fill fill) {
  while (now_ns() < fill.not_before_ns) {
  }
  for (u64 i = blockIdx.x * blockDim.x + threadIdx.x; i < fill.count; i += gridDim.x * blockDim.x)
    fill.words[i] = fill.pattern;
}

KERNEL read_clock(u64* time_ns) { *time_ns = now_ns(); }
