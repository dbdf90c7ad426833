/* The rotation of Lamport one-shot buffers, for SPIN. It shares no code with pdsim's model, and
 * none of its ideas: a slot holds a tag rather than bits, memory is sequentially consistent, and
 * each packet is pushed, cleared and polled in a step of its own.
 *
 * Define RANKS, BUFFERS, SIZE(call), SAME_CALL, BY_CURRENT and BARRIER.
 * A wrong sum is a failed assertion; a hang is an invalid end state. */

#define CALLS 4
#define MOST_PACKETS 2
#define SLOTS (RANKS * MOST_PACKETS)
#define EMPTY 0
#define UNFILLED 255
#define CELL(rank, buffer, slot) cells[((rank) * BUFFERS + (buffer)) * SLOTS + (slot)]
#define TAG(call, source, packet) (1 + ((call) * RANKS + (source)) * MOST_PACKETS + (packet))

byte cells[RANKS * BUFFERS * SLOTS] = UNFILLED;
byte filled;

active [RANKS] proctype rank() {
  byte call, current, peer, packet, slot, extent;

  d_step {
    for (slot : 0 .. BUFFERS * SLOTS - 1) { CELL(_pid, 0, slot) = EMPTY };
    slot = 0;
    filled++
  };
  !BARRIER || filled == RANKS;

  for (call : 0 .. CALLS - 1) {
    current = call % BUFFERS;
    for (packet : 0 .. SIZE(call) - 1) {
      for (peer : 0 .. RANKS - 1) {
        CELL(peer, current, _pid * SIZE(call) + packet) = TAG(call, _pid, packet)
      }
    };

    extent = (SAME_CALL -> 0 : (BY_CURRENT -> RANKS * SIZE(call) : extent));
    for (slot : 1 .. extent) { CELL(_pid, (call + BUFFERS - 1) % BUFFERS, slot - 1) = EMPTY };
    extent = RANKS * SIZE(call);

    for (packet : 0 .. SIZE(call) - 1) {
      for (peer : 0 .. RANKS - 1) {
        slot = peer * SIZE(call) + packet;
        atomic {
          CELL(_pid, current, slot) != EMPTY;
          assert(CELL(_pid, current, slot) == TAG(call, peer, packet))
        };
        if
        :: SAME_CALL -> CELL(_pid, current, slot) = EMPTY
        :: else
        fi
      }
    }
  }
}
