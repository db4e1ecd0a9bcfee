/* One lane of three ranks in a call that may run Direct: protocol/vote.hpp. Any rank may veto, any wait may fail at any
 * moment, and rank 0 may die anywhere. There is no clock: a rank may stop between any two steps, and a vote may be on
 * its way, for any time. No rank may touch one that has left, no two may choose differently, and all must end. */

#undef RANKS
#define RANKS 3
#define YES 1
#define NO 2
#define FINISHED 1
#define WITHDRAWN 2
#define ENTERED 3
#define CLOSED 4
#define NEXT ((me + 1) % RANKS)
#define LAST ((me + 2) % RANKS)
#define AT(sender, receiver) ((sender) * RANKS + (receiver))
#define IS_DEAD(rank) ((rank) == 0 && is_dead)

byte cast[RANKS], vote[RANKS * RANKS], parting[RANKS * RANKS];
bool has_left[RANKS], direct, staged, is_dead;

#ifdef WITHOUT_ATOMICS
#define exchange(word, value) found = word; word = value
#else
#define exchange(word, value) d_step { found = word; word = value }
#endif

/* The vote arrives at the latest when it is read. Until then, the wait may fail. */
inline enter_and_hear(peer) {
  exchange(parting[AT(me, peer)], ENTERED);
  atomic {
    if
#ifdef WITHOUT_HEEDING_A_CLOSED_WORD
    :: starts && cast[peer] != 0 -> vote[AT(peer, me)] = cast[peer]
#else
    :: starts && cast[peer] != 0 && found != CLOSED -> vote[AT(peer, me)] = cast[peer]
#endif
    :: starts = false
    fi;
    found = 0
  }
}

inline close_and_stay(peer) {
  exchange(parting[AT(peer, me)], CLOSED);
#ifndef WITHOUT_STAYING
  atomic { found != ENTERED || parting[AT(peer, me)] != CLOSED || IS_DEAD(peer); found = 0 }
#endif
}

proctype lane(byte me) {
  byte found;
  bool starts = true;
  {
    if :: cast[me] = YES :: cast[me] = NO; goto stream fi;
    enter_and_hear(NEXT);
    enter_and_hear(LAST);
    if
    :: starts && (vote[AT(NEXT, me)] == NO || vote[AT(LAST, me)] == NO) ->
#ifndef WITHOUT_PARTING_AFTER_A_VETO
       parting[AT(me, NEXT)] = WITHDRAWN;
       parting[AT(me, LAST)] = WITHDRAWN;
#endif
       goto stream
    :: else
    fi;
    if :: d_step { starts; direct = true; assert(!staged && !has_left[NEXT] && !has_left[LAST]) } :: !starts fi;
    parting[AT(me, NEXT)] = (starts -> FINISHED : WITHDRAWN);
    parting[AT(me, LAST)] = (starts -> FINISHED : WITHDRAWN);
    if
    :: starts && parting[AT(NEXT, me)] == FINISHED && parting[AT(LAST, me)] == FINISHED
    :: close_and_stay(NEXT); close_and_stay(LAST)
    fi;
    goto leave;
stream:
    atomic { staged = true; assert(!direct) };
leave:
    has_left[me] = true
  } unless { IS_DEAD(me) }
}

init { atomic { run lane(0); run lane(1); run lane(2) }; if :: is_dead = true :: skip fi }
