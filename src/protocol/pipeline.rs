//! The operations towards one peer that are accepted and not yet finished, in order.

use std::collections::VecDeque;

use super::atomics::Order;
use super::message::{Message, Scratch};
use super::queue::{Answer, Data, Queue, Queued, Then};
use crate::error::{Error, Refusal};
use crate::fifo::Fifo;
use crate::sys::bytes::Destination;
use crate::transport::{Admission, LONGEST_RECORD, Link, Operation, OwnedRecord, Record};

#[derive(Default)]
pub struct Pipeline {
    /// What the link has not taken yet.
    backlog: Queue,
    /// The data of the backlog's packed puts, from `staged_from` on.
    staged: Vec<u8>,
    staged_from: usize,
    /// What the link has started.
    started: Fifo<Then>,
    /// The atomics that the peer has yet to answer. A transfer could overtake them, and so waits.
    unanswered: VecDeque<(Then, Option<Destination<'static>>)>,
    /// Our answers to the peer's. They pass the backlog, which may be waiting for the peer's own.
    answers: VecDeque<Result<u64, Refusal>>,
    /// There was no memory for something that cannot be refused, so the connection must end.
    pub has_lost_something: bool,
}

/// What came of offering the next thing that waits to the link.
pub enum Submitted {
    /// There is none, or it cannot go yet.
    Nothing,
    Moved,
    Ended(Then, Result<(), Refusal>),
}

fn store(wanted: Option<Destination<'_>>, value: u64) {
    wanted.into_iter().for_each(|place| place.copy_from(value.to_ne_bytes()[..].into()));
}

impl Pipeline {
    #[inline]
    pub fn has_backlog(&self) -> bool {
        !(self.backlog.is_empty() & self.answers.is_empty())
    }

    /// Whether a new operation of any kind may go straight to the link.
    #[inline]
    pub fn is_clear(&self) -> bool {
        !self.has_backlog() & self.unanswered.is_empty()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.is_clear() & self.started.is_empty()
    }

    /// Makes room for so many more in the backlog, with so many `packed` bytes among them. Its
    /// length is the caller's choice.
    pub fn reserve(&mut self, count: usize, packed: usize) -> Result<(), Error> {
        let reserved = self.backlog.try_reserve(count).and(self.staged.try_reserve(packed));
        reserved.map_err(|_| Error::OutOfMemory)
    }

    pub fn enqueue(&mut self, operation: &Operation<'_>, then: Then) {
        let (data, record) = match *operation {
            Operation::Send(record) => (Data::None, Some(record)),
            Operation::Transfer { local, remote, record } => {
                (Data::Transfer { local, remote }, record)
            }
            Operation::Packed { data, to, record } => {
                data.append_to(&mut self.staged);
                (Data::Packed { len: data.len(), to }, record)
            }
        };
        self.push(Queued::new(data, record, then));
    }

    pub fn push(&mut self, queued: Queued) {
        self.backlog.push(queued);
    }

    /// Queues a message whose fate nobody waits for.
    pub fn say(&mut self, message: Message<'_>) {
        match self.reserve(1, 0) {
            Ok(()) => {
                self.push(Queued::record(message.encode(&mut Scratch::default()), Then::Nothing))
            }
            Err(_) => self.has_lost_something = true,
        }
    }

    pub fn answer(&mut self, answer: Result<u64, Refusal>) {
        match self.answers.try_reserve(1) {
            Ok(()) => self.answers.push_back(answer),
            Err(_) => self.has_lost_something = true,
        }
    }

    #[inline]
    pub fn start(&mut self, then: Then) {
        self.started.push(then);
    }

    /// The oldest started operation has ended.
    #[inline]
    pub fn finish(&mut self) -> Option<Then> {
        self.started.pop()
    }

    /// The oldest atomic has been answered, with this `value` if it succeeded.
    pub fn finish_atomic(&mut self, value: Option<u64>) -> Option<Then> {
        let (then, previous) = self.unanswered.pop_front()?;
        value.into_iter().for_each(|value| store(previous, value));
        Some(then)
    }

    /// An atomic whose target is mapped waits to be done in place. If it went to the peer instead,
    /// the next would have to follow it, and so on for as long as they kept coming.
    fn submit_mapped_atomic(&mut self, link: &mut dyn Link) -> Option<Submitted> {
        let next = self.backlog.front_mut()?;
        let (Answer::Awaited(previous), Ok(Message::Atomic { id, body })) =
            (next.answer, Message::decode(next.record.as_ref()?.borrow()))
        else {
            return None;
        };
        let (order, operands) = Order::split_off(body).ok()?;
        let operands = match &next.data {
            Data::Parcel { chunks, sent: 0 } => chunks.bytes(),
            Data::None => operands,
            _ => return None,
        };
        let (atomic, len) =
            order.atomic(operands).ok().filter(|(atomic, _)| link.maps(atomic.target))?;
        let outcome = match self
            .unanswered
            .is_empty()
            .then(|| atomic.try_mapped(len, link).transpose())
            .flatten()
        {
            None => return link.maps(atomic.target).then_some(Submitted::Nothing),
            Some(outcome) => outcome.map(|value| store(previous, value)),
        };
        if outcome.is_ok() && order.has_id() {
            (next.data, next.answer, next.record) =
                (Data::None, Answer::None, Some(Record::quick(id).into()));
            return Some(Submitted::Moved);
        }
        Some(Submitted::Ended(self.dequeue()?.then, outcome))
    }

    pub fn submit_next(&mut self, link: &mut dyn Link) -> Submitted {
        let is_atomic = |next: &Queued| matches!(next.answer, Answer::Awaited(_));
        if self.answers.is_empty()
            && self.backlog.front().is_some_and(is_atomic)
            && let Some(submitted) = self.submit_mapped_atomic(link)
        {
            return submitted;
        }
        let mut send = |message: Message<'_>| {
            link.submit(&Operation::Send(message.encode(&mut Scratch::default())))
                != Ok(Admission::Full)
        };
        let moved_if = |sent| if sent { Submitted::Moved } else { Submitted::Nothing };
        if let Some(&answer) = self.answers.front() {
            return moved_if(send(Message::Answer(answer)) && self.answers.pop_front().is_some());
        }
        let Some(next) = self.backlog.front_mut() else { return Submitted::Nothing };
        if let Data::Parcel { chunks, sent } = &mut next.data
            && let (all, rest @ 1..) = (chunks.bytes(), chunks.bytes().len() - *sent)
        {
            let bytes = all.part(*sent, rest.min(LONGEST_RECORD));
            let went = send(Message::Chunk { total: all.len() as u64, bytes });
            *sent += if went { bytes.len() } else { 0 };
            return moved_if(went);
        }
        if matches!(next.answer, Answer::Awaited(_)) && self.unanswered.try_reserve(1).is_err() {
            return Submitted::Nothing;
        }
        let record = next.record.as_ref().map(OwnedRecord::borrow);
        let admission = match next.data {
            Data::Withdrawn(_) => Ok(Admission::Finished),
            Data::None | Data::Parcel { .. } => {
                link.submit(&Operation::Send(record.expect("an operation has data or a record")))
            }
            _ if !self.unanswered.is_empty() => Ok(Admission::Full),
            Data::Transfer { local, remote } => {
                link.submit(&Operation::Transfer { local, remote, record })
            }
            Data::Packed { len, to } => {
                let data = self.staged[self.staged_from..][..len].into();
                link.submit(&Operation::Packed { data, to, record })
            }
        };
        if admission == Ok(Admission::Full) {
            return Submitted::Nothing;
        }
        let Queued { then, answer, .. } = self.dequeue().expect("it was there a moment ago");
        match (admission, answer) {
            (Ok(Admission::Started), _) => self.start(then),
            (Ok(_), Answer::Awaited(previous)) => self.unanswered.push_back((then, previous)),
            _ => return Submitted::Ended(then, admission.map(drop)),
        }
        Submitted::Moved
    }

    /// How many of the operations of the request `serial` have not begun.
    pub fn count_unstarted(&mut self, serial: u32) -> Result<usize, Error> {
        Ok(self.backlog.unstarted(serial)?.count())
    }

    /// Takes those out, and gives how many of them had used a credit.
    pub fn withdraw(&mut self, serial: u32) -> Result<usize, Error> {
        let records = self.backlog.unstarted(serial)?.filter_map(|queued| queued.withdraw().record);
        let credits = records.filter(|record| Message::needs_credit(record.borrow())).count();
        while let Some(Queued { data: Data::Withdrawn(len), .. }) =
            self.backlog.pop_latest_if(Queued::is_withdrawn)
        {
            self.staged.truncate(self.staged.len() - len);
        }
        Ok(credits)
    }

    /// The operations that the link has not taken.
    pub fn backlog(&self) -> impl Iterator<Item = &Queued> {
        self.backlog.iter()
    }

    /// Has the atomics that are under way store no previous value.
    pub fn forget_outputs(&mut self) {
        self.unanswered.iter_mut().for_each(|(_, previous)| *previous = None);
        for position in self.backlog.start()..self.backlog.end() {
            if let Answer::Awaited(previous) = &mut self.backlog.at(position).answer {
                *previous = None;
            }
        }
    }

    /// What follows each operation that has not ended, roughly the latest first.
    pub fn thens(&self) -> impl Iterator<Item = &Then> {
        let queued = self.backlog.iter().rev().map(|queued| &queued.then);
        let unanswered = self.unanswered.iter().rev().map(|(then, _)| then);
        queued.chain(unanswered).chain(self.started.iter().rev())
    }

    /// Gives up the oldest operation, started or not.
    pub fn abandon(&mut self) -> Option<Then> {
        self.answers.clear();
        self.finish().or_else(|| self.finish_atomic(None)).or_else(|| Some(self.dequeue()?.then))
    }

    fn dequeue(&mut self) -> Option<Queued> {
        let queued = self.backlog.pop()?;
        if let Data::Packed { len, .. } | Data::Withdrawn(len) = queued.data {
            self.staged_from += len;
            if 2 * self.staged_from >= self.staged.len() {
                self.staged.drain(..self.staged_from);
                self.staged_from = 0;
            }
        }
        Some(queued)
    }

    /// Gives back the memory of a past burst.
    pub fn trim(&mut self, keep: usize) {
        self.backlog.trim(keep);
        self.staged.shrink_to(keep);
        self.started.shrink_to(keep);
        self.unanswered.shrink_to(keep);
        self.answers.shrink_to(keep);
    }
}
