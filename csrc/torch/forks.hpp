// Keeps a fork safe beside native threads that take the GIL, as Yali's do to run callbacks and to drop tensors.
#pragma once

namespace yali_torch {

/// Such a thread locks Python's list of threads before it has the GIL, so a fork can find the list locked. Many
/// releases of Python 3.10 and 3.11 then wait for that lock in the child, for ever (CPython's gh-112275).
void unlock_thread_list_in_forks();

}  // namespace yali_torch
