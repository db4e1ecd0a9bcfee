/* One lane of a GPU channel, carrying short and long messages for ever: protocol/messages.hpp, with flags that
 * wrap after four messages. The real counters never wrap. Here they do, far enough apart to be told apart. */

#define SLOTS 2
#define PERIOD 4
#define COUNTS 8
#define AHEAD(a, b) (((a) + COUNTS - (b)) % COUNTS)
#define SLOT (count % SLOTS)
#define FLAG (count % PERIOD + 1)

byte freed, arrived_for[SLOTS];
byte label_flag[SLOTS], data_flag[SLOTS];
bool is_long[SLOTS];
byte content[SLOTS]; /* for the check alone: the message's count plus one, or 0 once it is read */

active proctype sender() {
  byte count;
  do
  ::
#ifndef WITHOUT_WAITING_FOR_ROOM
     AHEAD(count, freed) < SLOTS;
#endif
     atomic { if :: is_long[SLOT] = true :: is_long[SLOT] = false fi; label_flag[SLOT] = FLAG };
     d_step {
       assert(content[SLOT] == 0);
       content[SLOT] = count + 1;
       if :: !is_long[SLOT] -> data_flag[SLOT] = FLAG :: else fi
     };
     if :: is_long[SLOT] -> arrived_for[SLOT] = count + 1 :: else fi;
     count = (count + 1) % COUNTS
  od
}

active proctype receiver() {
  byte count;
  do
  :: label_flag[SLOT] == FLAG;
     if
     :: is_long[SLOT] -> atomic { arrived_for[SLOT] == count + 1; arrived_for[SLOT] = 0 }
     :: else -> data_flag[SLOT] == FLAG
     fi;
     d_step { assert(content[SLOT] == count + 1); content[SLOT] = 0 };
#ifndef WITHOUT_WIPING
     if :: count % PERIOD >= PERIOD - SLOTS -> data_flag[SLOT] = 0 :: else fi;
#endif
     d_step { count = (count + 1) % COUNTS; freed = count }
  od
}
