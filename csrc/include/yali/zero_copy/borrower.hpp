// Maps the peers' segments when they ask for it, and unmaps them when they recall them.
#pragma once

#include "yali/zero_copy/directory.hpp"

namespace yali::detail {

/// One thread at a time.
class Borrower {
 public:
  Borrower(SegmentDriver& driver, Directories directories, int rank)
      : driver_(driver), directories_(std::move(directories)), rank_(rank) {}
  Borrower(const Borrower&) = delete;
  Borrower& operator=(const Borrower&) = delete;

  ~Borrower() {
    each_listing([&](Directory& /*owner*/, Directory::Listing& listing) {
      const Loan loan = listing.loans[rank_];
      if (loan == Loan::kMapped || loan == Loan::kRecalled) driver_.close(listing.mappings[rank_]);
    });
    directories_[rank_]->retired = true;
    for (Directory* directory : directories_) {
      if (directory != nullptr) directory->ring();
    }
  }

  /// Answers what has been asked.
  void serve() {
    each_listing([&](Directory& owner, Directory::Listing& listing) {
      std::atomic<Loan>& loan = listing.loans[rank_];
      Loan seen = loan;
      if (seen == Loan::kAsked && !owner.retired && loan.compare_exchange_strong(seen, Loan::kOpening)) {
        listing.mappings[rank_] = driver_.open(listing.handle);
        loan = listing.mappings[rank_] != nullptr ? Loan::kMapped : Loan::kRefused;
        owner.ring();
      }
      // A dead owner's mappings stay: it may have voted for a call that this rank has yet to run.
      if (seen == Loan::kRecalled || (seen == Loan::kMapped && owner.retired)) {
        driver_.close(listing.mappings[rank_]);
        loan = Loan::kNone;
        owner.ring();
      }
    });
  }

 private:
  template <class Body>
  void each_listing(Body body) {
    for (Directory* owner : directories_) {
      if (owner == nullptr || owner == directories_[rank_]) continue;
      for (Directory::Listing& listing : owner->listings) body(*owner, listing);
    }
  }

  SegmentDriver& driver_;
  Directories directories_;
  int rank_;
};

}  // namespace yali::detail
