//! Finding out that a collective cannot end, and telling the other members.
//!
//! Members whose arguments differ usually notice when their data meets. If they wait for each other
//! instead, as when each takes the other for the root, one that has waited for a while asks.

use super::group::Group;
use super::inbox::{Failure, Inquiry, Notice};
use super::plan::Plan;
use super::run::signatures_agree;
use super::{Communicator, Table};
use crate::Rank;
use crate::error::{Error, Fault};
use crate::job::Job;
use crate::job::message::Message;
use crate::job::session::Continuation;

impl Failure {
    /// Why the collectives fail, as the rank `own` should put it on hearing this from `sender`.
    pub(super) fn fault(&self, own: Rank, sender: Rank) -> Fault {
        match self.culprit {
            culprit if !self.is_mismatch => Fault::Member(culprit),
            culprit => Fault::Mismatch(if culprit == own { sender } else { culprit }),
        }
    }
}

impl Job {
    /// Acts on what `peer` has said about any communicator.
    #[cold]
    pub(super) fn take_notices(&self, peer: Rank, table: &mut Table) {
        let notices = std::mem::take(&mut self.worker.lock(peer).session.collectives.notices);
        for notice in notices {
            let (Notice::Failure(Failure { group: tag, .. })
            | Notice::Inquiry(Inquiry { group: tag, .. })) = notice;
            let group = table.by_tag.get(&tag).map(|&Communicator(index)| &mut table.groups[index]);
            match (notice, group) {
                (Notice::Failure(notice), Some(group)) => {
                    group.fail_from(notice.from, notice.fault(self.rank, peer));
                    self.spread_failure(group, [].into_iter());
                }
                (Notice::Failure(notice), None) => {
                    let failure = (notice.from, notice.fault(self.rank, peer));
                    let earliest = table.early_failures.entry(tag).or_insert(failure);
                    earliest.0 = earliest.0.min(notice.from);
                }
                (Notice::Inquiry(inquiry), Some(group)) => self.answer(inquiry, peer, group),
                // The peer asks again for as long as it waits.
                (Notice::Inquiry(_), None) => {}
            }
        }
    }

    /// Tells a `peer` that waits for our contribution if that will never come.
    fn answer(&self, inquiry: Inquiry, peer: Rank, group: &mut Group) {
        let Inquiry { number, signature, received, .. } = inquiry;
        let disagrees = match number.checked_sub(group.ended) {
            Some(index) => group
                .runs
                .get(index as usize)
                .is_some_and(|run| !signatures_agree(run.signature, signature)),
            // That collective is over here, and nothing of ours is still on its way.
            None => self.worker.lock(peer).session.collectives.sent == received,
        };
        let Some(fault) = group.fault_of(number).or(disagrees.then_some(Fault::Mismatch(peer)))
        else {
            return;
        };
        group.fail_from(number, fault);
        self.tell(peer, Message::Notice(self.notice(group, number, fault)));
        self.spread_failure(group, [].into_iter());
    }

    fn notice(&self, group: &Group, from: u64, fault: Fault) -> Notice {
        let (culprit, is_mismatch) = match fault {
            Fault::Member(culprit) => (culprit, false),
            Fault::Mismatch(culprit) => (culprit, true),
            _ => (self.rank, false),
        };
        Notice::Failure(Failure { group: group.tag, from, culprit, is_mismatch })
    }

    fn tell(&self, peer: Rank, message: Message<'_>) {
        // One that is gone has no need to know.
        let _ = self.worker.lock(peer).send(message, Continuation::Nothing);
    }

    /// Tells our neighbours, and these others, that the communicator has failed.
    #[cold]
    pub(super) fn spread_failure(&self, group: &mut Group, others: impl Iterator<Item = usize>) {
        let Some(((from, fault), position)) = group.failure.zip(group.position) else { return };
        let message = Message::Notice(self.notice(group, from, fault));
        for member in Plan::neighbours((position, group.members.len())).chain(others) {
            if group.warned.insert(member) {
                self.tell(group.members.rank_at(member), message);
            }
        }
    }

    /// Asks each member that has kept a collective waiting since the last call whether it means to
    /// contribute. Says whether any collective is under way.
    pub(in crate::job) fn ask_late_members(&self) -> bool {
        let table = &mut *self.collectives.table.lock();
        for &Communicator(index) in &table.busy {
            let Group { runs, members, tag, ended, .. } = &mut table.groups[index];
            let Some(run) = runs.front_mut() else { continue };
            let Some(late) = run.late_partner() else { continue };
            let connection = &mut *self.worker.lock(members.rank_at(late));
            let (is_idle, session) = (!connection.link.has_backlog(), &mut connection.session);
            // Questions must not pile up for a member that is stopped.
            if is_idle && !session.collectives.has_contribution_for(*tag) {
                let (signature, received) = (run.signature, session.collectives.received);
                let inquiry = Inquiry { group: *tag, number: *ended, signature, received };
                let message = Message::Notice(Notice::Inquiry(inquiry));
                // The collective itself notices if the member is gone.
                let _ = connection.send(message, Continuation::Nothing);
            }
        }
        !table.busy.is_empty()
    }

    /// Tells the `connected` members of each communicator how many of its collectives this rank has
    /// joined, since it will join no more.
    pub(in crate::job) fn report_joined(&self, connected: &[Rank]) {
        let table = self.collectives.table.lock();
        for group in table.groups.iter().filter(|group| group.joined() > 0) {
            let message = Message::Joined { group: group.tag, count: group.joined() };
            let is_connected = |&rank: &Rank| connected.binary_search(&rank).is_ok();
            let others = group.members.iter().filter(|&rank| rank != self.rank);
            others.filter(is_connected).for_each(|rank| self.tell(rank, message));
        }
    }

    /// Fails the collectives that a member has left without joining. They would fail in any case,
    /// but perhaps only when the other members join, which a rank that is leaving need not await.
    pub(in crate::job) fn fail_deserted_collectives(&self) {
        let table = &mut *self.collectives.table.lock();
        for &Communicator(index) in &table.busy {
            let group = &mut table.groups[index];
            let Some(run) = group.runs.front() else { continue };
            // A member that we exchange data with cannot have done its part without a connection.
            let was_never_there = |&rank: &Rank| {
                matches!(self.transport_to(rank), Err(Error::Peer { fault: Fault::Absent, .. }))
            };
            let partners = run.partners().map(|position| group.members.rank_at(position));
            let absent = partners.filter(was_never_there).map(|rank| (group.ended, rank));
            let departed = group.members.iter().filter_map(|rank| {
                let connection = self.worker.lock_peer(self.worker.known_peer(rank)?);
                let joined =
                    connection.session.collectives.joined.get(&group.tag).copied().unwrap_or(0);
                let has_left =
                    connection.link.has_peer_left() || connection.failure() == Some(Fault::Left);
                (has_left && joined < group.joined()).then_some((joined, rank))
            });
            if let Some((from, rank)) = absent.chain(departed).min() {
                group.fail_from(from, Fault::Member(rank));
                self.shared.stimulus.raise();
            }
        }
    }
}
