//! The side of every rank but 0: getting a parent from the root, and then in each round passing
//! blocks up the tree and the result down.

use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use super::children::Children;
use super::connection::Connection;
use super::layout::{FAN_OUT, HostId, ROOTS_HOST};
use super::listener::RankListener;
use super::wire::{self, Failure, Frame, Kind};
use super::{Job, dial, within};
use crate::bootstrap::Place;
use crate::error::SetupError;
use crate::log;
use crate::sys::{host, interfaces};
use crate::wireup::Callers;

/// How much longer than its parent a member waits. The rank nearest the root knows best who is late.
const GRACE: Duration = Duration::from_secs(2);

/// How long a member calls a root that has answered before. One that refuses now has given up.
const RETURN_TIMEOUT: Duration = Duration::from_secs(10);

/// The exchange as a rank other than 0 has it.
pub struct Member {
    place: Place,
    timeout: Duration,
    parent: Connection,
    /// How many connections lie between this rank and the root.
    depth: u32,
    pub children: Children,
    /// It exists only until every rank has joined.
    listener: Option<RankListener>,
    local_address: Option<IpAddr>,
}

impl Member {
    /// Joins the tree, and waits until every other rank has. `call_root` takes a deadline.
    pub fn join(
        job: &Job<'_>,
        call_root: impl Fn(Instant) -> Result<Connection, SetupError>,
    ) -> Result<Self, SetupError> {
        let root = call_root(Instant::now() + job.time_to_join)?;
        let (listener, offer) = listen_for_children(job, &root).unzip();
        let mut member = Self {
            place: job.place,
            timeout: job.settings.timeout,
            local_address: root.local_address(),
            parent: root,
            depth: 1,
            children: Children::default(),
            listener,
        };
        let assignment = member.ask_for_parent(Kind::Offer, &offer.unwrap_or_default())?;
        if let (parent @ 1.., Some((&depth, address))) =
            (assignment.rank, assignment.body.split_first())
        {
            let deadline = Instant::now() + job.time_to_join / 2;
            match dial::parent(job, parent, address, deadline) {
                Ok(parent) => (member.parent, member.depth) = (parent, u32::from(depth) + 1),
                Err(cause) => {
                    log!(Info, "rank 0 takes the place of rank {parent} during start-up: {cause}");
                    member.parent =
                        call_root(Instant::now() + RETURN_TIMEOUT.min(job.time_to_join))?;
                    member.ask_for_parent(Kind::Return, &[])?;
                }
            }
        }
        member.allgather(&[]).map(|_| member)
    }

    /// The address from which we have reached the root.
    pub fn local_address(&self) -> Option<IpAddr> {
        self.local_address
    }

    /// Sends our block and those from below to the parent, and passes its answer down.
    pub fn allgather(&mut self, mine: &[u8]) -> Result<Vec<u8>, SetupError> {
        let all = self.take_part(mine);
        let all =
            all.inspect_err(|failure| self.children.dismiss(&failure.encode(self.place.rank)));
        Ok(all?)
    }

    fn take_part(&mut self, mine: &[u8]) -> Result<Vec<u8>, Failure> {
        let Frame { kind, body, .. } = self.ask(Kind::Block, mine)?;
        if kind != Some(Kind::Result) || body.len() != mine.len() * self.place.size as usize {
            return Err(self.out_of_step());
        }
        if self.listener.take().is_some() {
            self.children.drop_silent();
        }
        if self.children.iter().len() > 0 {
            self.children
                .broadcast(&wire::encode(Kind::Result, 0, &body), self.timeout)
                .inspect_err(|failure| self.pass_up(failure))?;
        }
        Ok(body)
    }

    fn ask_for_parent(&mut self, kind: Kind, offer: &[u8]) -> Result<Frame, Failure> {
        // Children wait in the kernel's queue until there is a parent to pass their blocks to.
        let listener = self.listener.take();
        let answer = self.ask(kind, offer)?;
        self.listener = listener;
        if answer.kind == Some(Kind::Assignment) { Ok(answer) } else { Err(self.out_of_step()) }
    }

    /// Sends the parent a frame, and passes up what the children send until it answers.
    fn ask(&mut self, kind: Kind, body: &[u8]) -> Result<Frame, Failure> {
        let deadline = Instant::now() + self.timeout + GRACE * self.depth;
        let mut upward = wire::encode(kind, self.place.rank, body);
        loop {
            // If the parent has hung up, reading tells more: it may have said why.
            let sent = self.parent.send(&upward, deadline);
            match self.parent.try_receive() {
                Ok(Some(answer)) => return answer.checked(),
                Ok(None) if Instant::now() < deadline => sent.map_err(|error| self.lost(&error))?,
                Ok(None) => return Err(self.lost(&ErrorKind::TimedOut.into())),
                Err(error) => return Err(self.lost(&error)),
            }
            let listener = self.listener.as_ref();
            let others =
                listener.map(RankListener::poller).into_iter().chain([self.parent.as_fd()]);
            let frames = self
                .children
                .receive(others, listener.map_or(deadline, |it| it.next_due(deadline)))
                .inspect_err(|failure| self.pass_up(failure))?;
            let encode =
                |(_, frame): (_, Frame)| wire::encode(Kind::Block, frame.rank, &frame.body);
            upward = frames.into_iter().flat_map(encode).collect();
            match self.listener.as_mut().map(RankListener::serve) {
                Some(Ok(arrivals)) => {
                    arrivals.into_iter().for_each(|it| self.children.add(it.connection))
                }
                // The callers that this refuses return to the root.
                Some(Err(_)) => self.listener = None,
                None => {}
            }
        }
    }

    /// Tells the parent of a failure below this rank, if that takes no waiting.
    fn pass_up(&self, failure: &Failure) {
        let _ = self.parent.send(&failure.encode(self.place.rank), Instant::now());
    }

    fn lost(&self, error: &io::Error) -> Failure {
        let parent = self.parent.rank;
        Failure::from(match error.kind() {
            ErrorKind::TimedOut => format!("rank {parent} did not answer {}", within(self.timeout)),
            ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable => {
                format!("rank {parent}'s host has stopped answering: {error}")
            }
            _ => format!("rank {parent} left during start-up: {error}"),
        })
    }

    fn out_of_step(&self) -> Failure {
        format!("rank {} is out of step with rank {}", self.parent.rank, self.place.rank).into()
    }
}

/// A listener and the offer that describes it, unless the root has room for every rank or this one
/// cannot listen. Only a rank on another host than the root's can be called by TCP.
fn listen_for_children(job: &Job<'_>, root: &Connection) -> Option<(RankListener, Vec<u8>)> {
    if job.place.size <= FAN_OUT + 1 {
        return None;
    }
    let open = |callers| RankListener::on_free_port(job, callers, root.local_address()).ok();
    let (host, (listener, address)) = match root.local_address().filter(|_| !root.is_local()) {
        Some(address) => {
            (host_id(address), open(Callers::Anywhere).or_else(|| open(Callers::None))?)
        }
        None => (ROOTS_HOST, open(Callers::None)?),
    };
    Some((listener, [&host[..], &address].concat()))
}

/// The `address` tells hosts apart where `/proc` does not.
fn host_id(address: IpAddr) -> HostId {
    let (namespace, address) =
        (host::network_namespace().to_le_bytes(), interfaces::as_ipv6(address));
    let parts = [&host::boot_id()[..], &namespace, &address.octets()];
    parts.concat().try_into().expect("the parts fill an id")
}
