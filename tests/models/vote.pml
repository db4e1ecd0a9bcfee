/* One lane of three ranks in a call that may run Direct: protocol/vote.hpp. Any rank may veto, and any wait may fail at
 * any moment. A vote takes time to arrive. No rank may touch one that has left, and no two may choose differently. */

#undef RANKS
#define RANKS 3
#define YES 1
#define NO 2
#define FINISHED 1
#define WITHDRAWN 2
#define NEXT ((me + 1) % RANKS)
#define LAST ((me + 2) % RANKS)
#define AT(sender, receiver) ((sender) * RANKS + (receiver))

byte cast[RANKS], vote[RANKS * RANKS], parting[RANKS * RANKS];
bool has_left[RANKS], direct, staged;

active proctype links() {
  byte pair;
end:
  do
  :: atomic { select(pair : 0 .. RANKS * RANKS - 1); vote[pair] = cast[pair / RANKS]; pair = 0 }
  od
}

#ifdef WITHOUT_LOOKING_FOR_WITHDRAWALS
#define HEARD(peer) (vote[AT(peer, me)] != 0)
#else
#define HEARD(peer) (vote[AT(peer, me)] != 0 && parting[AT(peer, me)] != WITHDRAWN)
#endif
#define VETOED (vote[AT(NEXT, me)] == NO || vote[AT(LAST, me)] == NO)
#define HARMLESS(peer) (vote[AT(peer, me)] == 0 || parting[AT(peer, me)] != 0)

proctype lane(byte me) {
  byte how = WITHDRAWN;
  if :: cast[me] = YES :: cast[me] = NO; goto stream fi;
  if :: HEARD(NEXT) :: goto part fi;
  if :: HEARD(LAST) :: goto part fi;
  if :: VETOED -> goto stream :: else fi;
  d_step { direct = true; assert(!staged && !has_left[NEXT] && !has_left[LAST]); how = FINISHED };
part:
  parting[AT(me, NEXT)] = how;
  parting[AT(me, LAST)] = how;
  if
  :: how == FINISHED && parting[AT(NEXT, me)] == FINISHED && parting[AT(LAST, me)] == FINISHED
  :: skip;
#ifndef WITHOUT_LANDING
     d_step { vote[AT(NEXT, me)] = cast[NEXT]; vote[AT(LAST, me)] = cast[LAST] };
#endif
#ifndef WITHOUT_STAYING
     VETOED || (HARMLESS(NEXT) && HARMLESS(LAST))
#endif
  fi;
  goto leave;
stream:
  atomic { staged = true; assert(!direct) };
leave:
  has_left[me] = true
}

init { atomic { run lane(0); run lane(1); run lane(2) } }
