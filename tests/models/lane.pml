/* One lane of every rank, making any sequence of calls for ever: protocol/sequence.hpp, header.hpp, flash.hpp and
 * stream.hpp, with flags that wrap after four calls. It asserts that no box is overwritten before it is read,
 * and that no reader takes another call's or chunk's data. Spin itself finds deadlocks.
 *
 * Memory is sequentially consistent here. ThreadSanitizer checks the real code's acquires and releases. */

#define PERIOD 4
#define CHUNKS 5 /* enough to go round the ring of three */
#define PEERS (((1 << RANKS) - 1) ^ (1 << me))
#define AT(half, sender, receiver) (((half) * RANKS + (sender)) * RANKS + (receiver))
#define HALF (flag % 2)
#define ALL_PEERS(test) (test((me + 1) % RANKS) && test((me + RANKS - 1) % RANKS))

mtype = {barrier, flash, flash_two_hops, stream_short, stream, stream_two_hops, stream_in_place};
mtype script[2]; /* by half: what the first rank to get there has chosen */
byte started[2];

/* Flagged words stay until they are overwritten or wiped. */
byte greeting[2 * RANKS * RANKS];
byte step_flag[2 * RANKS * RANKS];
byte step_value[2 * RANKS * RANKS];
byte flagged[4 * RANKS * RANKS];

/* For the checks alone: who has yet to read a sender's box, and what it holds. */
byte unread[11 * RANKS];
byte content[11 * RANKS];

#define FLASH_BOX(hop) (7 + 2 * (hop) + HALF)
#define FIRST_HOP(chunk) ((chunk) == 0 -> HALF : 2 + (chunk) % 2)
#define LAST_HOP(chunk) (4 + (chunk) % 3)
#define ONLY_SLOT(chunk) ((chunk) == 0 -> HALF : LAST_HOP(chunk))
#define LABEL(chunk) (flag * 8 + (chunk))

#define EACH(statement) for (peer : 0 .. RANKS - 1) { if :: peer != me -> statement :: else fi }; peer = 0

#define BOX(box, sender) ((box) * RANKS + (sender))

#define PUT(box, chunk) atomic { \
  assert(unread[BOX(box, me)] == 0); \
  unread[BOX(box, me)] = PEERS; \
  content[BOX(box, me)] = LABEL(chunk) }

#define TAKE(box, chunk) atomic { EACH( \
  assert((unread[BOX(box, peer)] & (1 << me)) != 0 && content[BOX(box, peer)] == LABEL(chunk)); \
  unread[BOX(box, peer)] = unread[BOX(box, peer)] ^ (1 << me); \
  if :: unread[BOX(box, peer)] == 0 -> content[BOX(box, peer)] = 0 :: else fi) }

/* A CPU's sender reads the answers from its own boxes, so every peer must have relayed. */
#define TAKE_ANSWERS(box) assert(unread[BOX(box, me)] == 0)

#define GREETED(peer) (greeting[AT(HALF, peer, me)] == flag)
inline hear() {
#ifdef WITHOUT_HEARING
  skip
#else
  ALL_PEERS(GREETED)
#endif
}

#define ARRIVED_0(peer) (flagged[AT(HALF, peer, me)] == flag)
#define ARRIVED_1(peer) (flagged[AT(2 + HALF, peer, me)] == flag)
#define FLASH_SEND(hop) atomic { PUT(FLASH_BOX(hop), 0); atomic { EACH(flagged[AT(2 * hop + HALF, me, peer)] = flag) } }

inline signal() { atomic { EACH(step_flag[AT(HALF, me, peer)] = flag); EACH(step_value[AT(HALF, me, peer)] = step) } }

#define STEPPED(peer) (step_flag[AT(HALF, peer, me)] == flag && step_value[AT(HALF, peer, me)] >= step)
inline await() {
  if :: step == 0 -> hear() :: else fi;
#ifdef WITHOUT_LATER_WAITS
  step > 1 || ALL_PEERS(STEPPED)
#else
  ALL_PEERS(STEPPED)
#endif
}

inline one_hop(chunks) {
  for (step : 0 .. chunks) {
    if :: step < chunks -> PUT(ONLY_SLOT(step), step); signal() :: else fi;
    if :: step >= 1 -> TAKE(ONLY_SLOT(step - 1), step - 1) :: else fi;
    if :: step < chunks -> await() :: else fi
  }
}

inline two_hops() {
  for (step : 0 .. CHUNKS + 1) {
    if :: step < CHUNKS -> PUT(FIRST_HOP(step), step) :: else fi;
    if :: step >= 1 && step <= CHUNKS -> TAKE(FIRST_HOP(step - 1), step - 1); PUT(LAST_HOP(step - 1), step - 1) :: else fi;
    if :: step <= CHUNKS -> signal() :: else fi;
    if :: step >= 2 -> TAKE(LAST_HOP(step - 2), step - 2) :: else fi;
    if :: step <= CHUNKS -> await() :: else fi
  }
}

inline two_hops_in_place() {
  for (step : 0 .. CHUNKS + 1) {
    if :: step < CHUNKS -> PUT(ONLY_SLOT(step), step) :: else fi;
    if :: step >= 1 && step <= CHUNKS -> TAKE(ONLY_SLOT(step - 1), step - 1) :: else fi;
    if :: step <= CHUNKS -> signal() :: else fi;
    if :: step >= 2 -> TAKE_ANSWERS(ONLY_SLOT(step - 2)) :: else fi;
    if :: step <= CHUNKS -> await() :: else fi
  }
}

inline wipe_from() {
  greeting[AT(HALF, peer, me)] = 0;
  step_flag[AT(HALF, peer, me)] = 0;
  step_value[AT(HALF, peer, me)] = 0;
  flagged[AT(HALF, peer, me)] = 0;
  flagged[AT(2 + HALF, peer, me)] = 0
}

active [RANKS] proctype lane() {
  byte me = _pid, flag = 1, step, peer;
  mtype call;
  do
  :: atomic {
       if
       :: started[HALF] == 0 ->
          if
          :: script[HALF] = barrier
          :: script[HALF] = flash
          :: script[HALF] = flash_two_hops
          :: script[HALF] = stream_short
          :: script[HALF] = stream
          :: script[HALF] = stream_two_hops
          :: script[HALF] = stream_in_place
          fi
       :: else
       fi;
       call = script[HALF];
       started[HALF] = (started[HALF] + 1) % RANKS;
       if :: started[HALF] == 0 -> script[HALF] = 0 :: else fi;
       atomic { EACH(greeting[AT(HALF, me, peer)] = flag) }
     };
     if
     :: call == barrier -> hear()
     :: call == flash || call == flash_two_hops ->
        FLASH_SEND(0); hear(); ALL_PEERS(ARRIVED_0); TAKE(FLASH_BOX(0), 0);
        if :: call == flash_two_hops -> FLASH_SEND(1); ALL_PEERS(ARRIVED_1); TAKE(FLASH_BOX(1), 0) :: else fi
     :: call == stream_short -> one_hop(1)
     :: call == stream -> one_hop(CHUNKS)
     :: call == stream_two_hops -> two_hops()
     :: call == stream_in_place -> two_hops_in_place()
     fi;
     atomic {
#ifndef WITHOUT_WIPING
       if :: flag >= PERIOD - 1 -> EACH(wipe_from()) :: else fi;
#endif
       flag = flag % PERIOD + 1;
       step = 0;
       call = 0
     }
  od
}
