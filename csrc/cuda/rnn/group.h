// A block's place in its group, and how the group's blocks exchange values at each turn. This is
// all that differs between the persistent routes.
//
// Forward, each block sends its units' operands to every block. Backward, each sends every block a
// term of the gradients of that block's units. Either way a block receives about H values a row.
#pragma once

#include "cuda/rnn/mail.h"
#include "cuda/rnn/routes.h"

namespace fastrnn::cuda {

// What a persistent kernel is given.
struct Job {
  Plan plan;
  SimpleSweeps sweeps;
  PersistentBuffers buffers;
  int first_task;
};

struct Member {
  int slice, group, direction, first_rank;
  int local_row, local_unit, unit;  // this thread's; the first two within a lap and the slice
  bool has_unit;                    // even if that unit lies beyond the layer's last
  bool warp_has_units;

  FASTRNN_DEVICE explicit Member(const Job& job) {
    const Plan& plan = job.plan;
    slice = block_index() % plan.slices;
    group = block_index() / plan.slices;
    const int task = job.first_task + group;
    direction = task >= plan.tasks_per_direction;
    first_rank = (task - direction * plan.tasks_per_direction) * plan.laps * plan.rows;
    const unsigned stepper = thread_index() - plan.first_stepper;
    has_unit = pinned(int(stepper < unsigned(plan.rows * plan.units)));
    warp_has_units = uniform(has_unit);
    local_row = minimum(int(stepper / plan.units), plan.rows - 1);
    local_unit = stepper % plan.units;
    unit = has_unit ? slice * plan.units + local_unit : plan.hidden;
  }

  FASTRNN_DEVICE const Words* packed_weights(const Job& job) const {
    return job.buffers.weights +
           Index(direction * job.plan.slices + slice) * job.plan.packed_vectors();
  }
};

// A kernel that is compiled for this takes whichever route its plan names.
inline constexpr Route kAnyRoute = Route::kStepwise;

// An exchange is: send, end_sending and, a step later, receive. Work between the last two is off
// the critical path.
//
// Exchanges take plan.slots slots in turn. A block sends into one again only after receiving what
// its peers sent a step earlier, which they did after reading that slot. A single block going
// forward sends into the slot that it has just read.
template <Route kRoute, PassKind kPass, class Element>
class Exchange {
 public:
  // On return the operands are zero, and every block of the group may be sent to.
  FASTRNN_DEVICE Exchange(const Job& job, const Member& member, int part)
      : plan_(job.plan),
        has_unit_(member.has_unit),
        place_(pinned(place_of(member, part))),
        mailboxes_(
            advanced(job.buffers.mail + Index(member.group) * plan_.slots * plan_.mailbox_vectors,
                     keep(0), 16)),
        own_mail_(
            own((kForward ? 0 : member.slice * plan_.sheets * kSheetVectors) + thread_index())) {
    // Padding in the operand meets zero weights, but 0 · NaN would still be NaN.
    for (int at = plan_.operand_offset + 16 * thread_index(); at < plan_.terms_offset;
         at += 16 * block_threads()) {
      in_shared<Words>(shared_address(at)) = {};
    }
    if (route() != Route::kCluster) {
      sync_block();
      return;
    }
    if (thread_index() < plan_.slots) open_inbox(inbox(thread_index()));
    sync_cluster();
  }

  FASTRNN_DEVICE void leave() const {
    if (route() == Route::kCluster) sync_cluster();
  }

  // Of the buffer that passes values between this block's own threads at this turn. With two, a
  // warp may start the next turn while others finish this one.
  FASTRNN_DEVICE int local_buffer() const {
    const bool is_single = kForward && route() != Route::kCluster;
    return local_ + (is_single ? 0 : (sending_.slot & 1) * local_bytes_);
  }

  // The whole warp calls it.
  FASTRNN_DEVICE void send_operand(Element value) const {
    const int slot = sending_.slot, address = slot_address(slot) + place_;
    if (route() == Route::kBlock) {
      if (has_unit_) in_shared<Element>(address) = value;
    } else if (route() == Route::kCluster) {
      // Neighbours put a vector together, and each sends it to some of the peers.
      const int own = outbox_ + (slot & 1) * kPersistentThreads * kSize;
      in_shared<Element>(own) = value;
      sync_warp();
      const Words vector = in_shared<Words>(own & ~15);
      FASTRNN_UNROLL
      for (int peer = 0; peer < kMaxCluster; peer += kLanes) {
        if (peer && peer >= slices_) break;
        if (first_peer_ + peer < slices_)
          send_to_peer(first_peer_ + peer, address & ~15, vector, inbox(slot));
      }
    } else if (has_unit_) {
      post(advanced(reinterpret_cast<std::uint32_t*>(mail(slot, 0)), place_, 4),
           Stamp(sending_.round).on(value));
    }
  }

  // The terms of units `first` to `first` + 3 of the whole layer.
  FASTRNN_DEVICE void send_terms(bool exists, int row, int first, const Floats& values) const {
    const unsigned owner = route() == Route::kBlock ? 0 : quotient(first);
    const unsigned place = place_ + row * terms_stride_ + (first - owner * units_) * sizeof(float);
    const int slot = sending_.slot;
    if (route() == Route::kBlock) {
      if (exists) in_shared<Floats>(slot_address(slot) + place) = values;
    } else if (route() == Route::kCluster) {
      if (exists)
        send_to_peer(owner, slot_address(slot) + place, bits_as<Words>(values), inbox(slot));
    } else {
      const Stamp stamp(sending_.round);
      post(exists, mail(slot, owner * block_mail_ + place / 16),
           Words{{stamp.on(values[0]), stamp.on(values[1]), stamp.on(values[2]),
                  stamp.on(values[3])}});
    }
  }

  FASTRNN_DEVICE void end_sending() {
    advance(sending_);
    if (route() == Route::kBlock) sync_block();
  }

  // Nothing may go to a block that has ended.
  FASTRNN_DEVICE bool has_peers() const { return route() != Route::kBlock; }

  // Nothing is written there during the first step.
  FASTRNN_DEVICE int unused_slot() const {
    return slot_address(route() == Route::kGrid ? 1 : slots_ - 1);
  }

  // Returns the address of the operands or the terms that the group sent.
  FASTRNN_DEVICE int receive() {
    if (kForward && route() == Route::kBlock) return slot_address(sending_.slot);
    const Cursor at = receiving_;
    advance(receiving_);
    if (route() == Route::kBlock) return slot_address(at.slot);
    if (route() == Route::kCluster) {
      if (is_messenger_) expect_bytes(inbox(at.slot), received_bytes_);
      await_inbox(inbox(at.slot), at.round & 1);
      return slot_address(at.slot);
    }
    const int address = slot_address(kForward ? 0 : at.slot & 1);
    kForward ? fetch_mail(at, address) : add_up_mail(at, address);
    sync_block();
    return address;
  }

 private:
  static constexpr bool kForward = kPass == PassKind::kForward;
  static constexpr int kSize = sizeof(Element), kLanes = sizeof(Words) / kSize;
  // The kernels for any route have more options too, and no registers to spare.
  static constexpr int kMailInFlight = kRoute == kAnyRoute ? 4 : 8;
  static FASTRNN_DEVICE int keep(int value) { return kRoute == kAnyRoute ? value : uniform(value); }
  static FASTRNN_DEVICE int own(int value) { return kRoute == kAnyRoute ? value : pinned(value); }

  struct Cursor {
    int slot = 0, round = 0;  // of all the slots; only the parity counts
  };

  FASTRNN_DEVICE void advance(Cursor& cursor) const {
    if (++cursor.slot == slots_) cursor = {0, cursor.round ^ 1};
  }

  FASTRNN_DEVICE Route route() const { return kRoute == kAnyRoute ? plan_.route : kRoute; }

  // In a slot: of this thread's operand, or of its warp's terms. Operands in the mail count words.
  FASTRNN_DEVICE int place_of(const Member& member, int part) const {
    const int term = member.slice * plan_.parts + part,
              term_bytes = plan_.rows * plan_.terms_stride;
    if (route() != Route::kGrid) {
      return kForward ? member.local_row * plan_.operand_stride + member.unit * kSize
                      : term * term_bytes;
    }
    if (!kForward) return term / plan_.terms * kSheetVectors * 16 + term % plan_.terms * term_bytes;
    const int words = 4 * plan_.mail_width;
    return member.unit / words * 4 * kSheetVectors + member.local_row * words + member.unit % words;
  }

  // By a slice's units. A division is slow.
  FASTRNN_DEVICE unsigned quotient(unsigned n) const { return std::uint64_t(n) * inverse_ >> 32; }

  // How many sheets hold a vector for this thread.
  FASTRNN_DEVICE int count_mail() const {
    if (route() != Route::kGrid) return 0;
    const int width = plan_.mail_width, line = thread_index() / width;
    if (line >= (kForward ? plan_.rows : plan_.terms)) return 0;
    return kForward ? (plan_.read_vectors / plan_.rows - thread_index() % width + width - 1) / width
                    : (plan_.slices * plan_.parts - line + plan_.terms - 1) / plan_.terms;
  }

  // Where its first one goes in the operand.
  FASTRNN_DEVICE int place_mail() const {
    if (route() != Route::kGrid) return 0;
    const int width = plan_.mail_width;
    return thread_index() / width * plan_.operand_stride + thread_index() % width * 4 * kSize;
  }

  FASTRNN_DEVICE void fetch_mail(Cursor at, int operand) const {
    Stamp(at.round).collect<kMailInFlight>(
        mail(at.slot, own_mail_), mail_count_, [&](int sheet, bool exists, const Words& words) {
          const auto values = Stamp::opened<Element>(words);
          const int address = operand + mail_place_ + sheet * sheet_bytes_;
          if (exists) in_shared<Packet<Element, 4>>(address) = values;
        });
  }

  // Folds the group's many terms into plan.terms of them, in a fixed order.
  FASTRNN_DEVICE void add_up_mail(Cursor at, int terms) const {
    Floats sum{};
    Stamp(at.round).collect<kMailInFlight>(mail(at.slot, own_mail_), mail_count_,
                                           [&](int, bool, const Words& words) {
                                             const Floats term = Stamp::opened<float>(words);
                                             FASTRNN_UNROLL
                                             for (int i = 0; i < 4; ++i) sum[i] += term[i];
                                           });
    if (mail_count_) in_shared<Floats>(terms + 16 * thread_index()) = sum;
  }

  FASTRNN_DEVICE int slot_address(int slot) const { return first_slot_ + slot * slot_bytes_; }
  FASTRNN_DEVICE int inbox(int slot) const { return inboxes_ + slot * kInboxBytes; }
  FASTRNN_DEVICE Words* mail(int slot, int vector) const {
    return advanced(mailboxes_, slot * mailbox_vectors_ + vector, sizeof(Words));
  }

  const Plan& plan_;
  const bool has_unit_;
  const int place_;
  Words* const mailboxes_;
  const int own_mail_, mail_count_ = own(count_mail()), mail_place_ = own(place_mail());
  const int mailbox_vectors_ = keep(plan_.mailbox_vectors),
            block_mail_ = keep(plan_.sheets * kSheetVectors);
  const int sheet_bytes_ = keep(plan_.mail_width * 4 * kSize);  // of a row of the operand

  // The last thread is the least likely to have a unit.
  const bool is_messenger_ = pinned(thread_index() == plan_.threads - 1);
  const int slots_ = kRoute == Route::kBlock ? slots_of(kRoute, kPass, 1) : keep(plan_.slots);
  const int slices_ = keep(plan_.slices);
  const int first_slot_ =
      keep(shared_address(kForward ? plan_.operand_offset : plan_.terms_offset));
  const int slot_bytes_ = keep(kForward ? plan_.operand_bytes : plan_.terms_bytes);
  const int local_ = keep(shared_address(kForward ? plan_.terms_offset : plan_.operand_offset));
  const int local_bytes_ = keep(kForward ? plan_.terms_bytes : plan_.operand_bytes);
  const int inboxes_ = keep(shared_address(plan_.inbox_offset));
  const int received_bytes_ = keep(plan_.received_bytes);
  const int outbox_ = pinned(shared_address(plan_.outbox_offset) + thread_index() * kSize);
  const int first_peer_ = pinned(has_unit_ ? thread_index() % kLanes : kMaxCluster);
  const unsigned units_ = keep(plan_.units), terms_stride_ = keep(plan_.terms_stride);
  const unsigned inverse_ = keep(~0u / plan_.units + 1);

  Cursor sending_, receiving_;
};

}  // namespace fastrnn::cuda
