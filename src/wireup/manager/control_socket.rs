//! The life of a control socket: negotiating a channel over it, choosing between two that lead to
//! the same peer, and closing it.

use std::time::{Duration, Instant};

use super::{ControlSocket, PeerState, Purpose, Timer, Wireup};
use crate::error::{Fault, OsError, PathCause};
use crate::settings::TransportKind;
use crate::transport::AnyChannel;
use crate::wireup::Subscriber;
use crate::wireup::message::Message;
use crate::wireup::negotiation::{Negotiation, Offer, Plan, Progress, Role, is_adapter};
use crate::wireup::stall_detector::StallDetector;
use crate::{PeerId, log};

/// How often a path that is being tried is looked at.
const RESUME_AFTER: Duration = Duration::from_millis(1);

impl Wireup {
    pub(super) fn peer_state(&mut self, peer: PeerId) -> &mut PeerState {
        self.peers.entry(peer).or_default()
    }

    /// Adds a control socket, and returns its token. One that a rank has dialed becomes that peer's
    /// current socket only with its first offer, since the rank may yet choose another route.
    pub(super) fn open(&mut self, negotiation: Negotiation) -> Result<u64, Fault> {
        let watched = self.tokens.watch(&negotiation.socket).map_err(OsError::from);
        let token = watched
            .inspect_err(|&error| negotiation.send_or_ignore(&Message::Decline(error)))
            .map_err(Fault::Connect)?;
        if negotiation.dialed || negotiation.plan.role == Role::Endpoint {
            self.peer_state(negotiation.peer).control = Some(token);
        }
        self.controls.insert(token, ControlSocket { negotiation, watch: StallDetector::default() });
        Ok(token)
    }

    /// Runs `act` on the negotiation of the control socket `token`, if it exists, and handles the
    /// outcome.
    pub(super) fn step(
        &mut self,
        token: u64,
        act: impl FnOnce(&mut Negotiation) -> Result<Progress, Fault>,
        subscriber: &dyn Subscriber,
    ) {
        let Some(ControlSocket { negotiation: control, .. }) = self.controls.get_mut(&token) else {
            return;
        };
        let progress = act(control);
        if control.has_unsent() || matches!(progress, Ok(Progress::Trying)) {
            self.timers.set(Timer::Resume(token), Some(Instant::now() + RESUME_AFTER));
        }
        if control.is_replacing() && !control.dialed {
            // The new channel may need a data socket.
            let key = || (token, control.session.credentials().clone());
            self.sessions.entry(control.session.id()).or_insert_with(key);
        }
        match progress {
            Ok(Progress::Continuing | Progress::Trying) => {}
            Ok(Progress::Applied(frames)) => subscriber.applied(control.peer, frames),
            Ok(Progress::Doorbell) => subscriber.doorbell(control.peer),
            Ok(Progress::NeedsSocket(need)) => self.follow_up(token, need),
            Ok(Progress::Offered(offer)) => self.handle_offer(token, offer, subscriber),
            Ok(Progress::Connected(channel, applied)) => {
                self.deliver_channel(token, channel, applied, subscriber)
            }
            Err(fault) => self.fail(token, fault, subscriber),
        }
    }

    /// Decides between an offer on the control socket `token` and any other control socket that we
    /// have with that peer.
    fn handle_offer(&mut self, token: u64, offer: Offer, subscriber: &dyn Subscriber) {
        let Negotiation { peer, plan: Plan { role, .. }, .. } = self.controls[&token].negotiation;
        let PeerState { control, has_ended, is_connected, .. } = *self.peer_state(peer);
        let other = control.filter(|&other| other != token);
        match other.map(|other| self.controls[&other].negotiation.their_serial) {
            _ if has_ended => {
                self.controls[&token]
                    .negotiation
                    .send_or_ignore(&Message::Decline(OsError(libc::ECONNABORTED)));
                return self.close(token);
            }
            // The offer is older than the current control socket, and its dialer has closed this
            // one since.
            Some(Some(serial)) if offer.serial < serial => return self.close(token),
            // Both ends have dialed, and our call wins. Theirs is left unanswered rather than
            // closed, so that they still notice if this process dies.
            Some(None) if role == (Role::Rank { has_priority: true }) => {
                let earlier = self.peer_state(peer).crossed.replace((token, offer));
                return earlier.into_iter().for_each(|(earlier, _)| self.close(earlier));
            }
            // The peer has given up on the current control socket, perhaps during an outage.
            Some(_) if is_connected => self.end(peer, Fault::Dropped, subscriber),
            _ => other.into_iter().for_each(|other| self.abandon(other, false)),
        }
        self.peer_state(peer).control = Some(token);
        self.run_dialer(
            Purpose::Peer(peer),
            |dialer| {
                dialer.pause();
                None
            },
            subscriber,
        );
        self.step(token, |control| control.answer(offer, subscriber), subscriber);
    }

    fn deliver_channel(
        &mut self,
        token: u64,
        channel: AnyChannel,
        applied: Option<u64>,
        subscriber: &dyn Subscriber,
    ) {
        let control = &self.controls[&token].negotiation;
        let Negotiation { peer, plan: Plan { role, timeout, .. }, .. } = *control;
        let is_local = control.socket.is_unix();
        if control.has_given_socket_away() {
            self.tokens.poller().remove(&control.socket);
        }
        if let Some(socket) = control.data_socket.as_ref().filter(|_| !is_local) {
            // A socket that has failed already shows that at its first use.
            let _ = StallDetector::begin(socket, role, timeout);
            self.timers.set(
                Timer::DataSocket(token),
                Some(Instant::now() + StallDetector::period(timeout)),
            );
        }
        self.sessions.remove(&control.session.id());
        self.timers.set(Timer::Deadline(token), None);
        self.remove_dialer(Purpose::Peer(peer));
        let peer_state = self.peer_state(peer);
        (peer_state.plan, peer_state.is_connected) = (None, true);
        match applied {
            Some(applied) => subscriber.resume(peer, channel, is_local, applied),
            None => subscriber.connected(peer, channel, is_local),
        }
    }

    pub(super) fn check_data_socket(
        &mut self,
        token: u64,
        now: Instant,
        subscriber: &dyn Subscriber,
    ) {
        let Some(ControlSocket { negotiation: control, watch }) = self.controls.get_mut(&token)
        else {
            return;
        };
        let Some(cause) = watch.check(control, now) else {
            return self.timers.set(
                Timer::DataSocket(token),
                Some(now + StallDetector::period(control.plan.timeout)),
            );
        };
        let (peer, fault) = (control.peer, control.socket.path_fault(cause));
        self.abandon(token, cause == PathCause::BlackHole);
        self.end(peer, fault, subscriber);
    }

    fn fail(&mut self, token: u64, fault: Fault, subscriber: &dyn Subscriber) {
        let control = &self.controls[&token].negotiation;
        // If we could not take the dialer's last offer, that is why it has hung up.
        let fault = control
            .last_failure
            .filter(|_| !control.dialed && !control.is_replacing())
            .unwrap_or(fault);
        fault
            .as_our_error()
            .into_iter()
            .for_each(|error| control.send_or_ignore(&Message::Decline(error)));
        let (peer, role, may_pass) =
            (control.peer, control.plan.role, may_pass(fault, control.offered()));
        log!(Debug, "a connection with peer {peer} has failed: {fault}");
        self.abandon(token, false);
        let peer_state = self.peer_state(peer);
        peer_state.crossed.take_if(|(crossed, _)| *crossed == token);
        if peer_state.control.take_if(|control| *control == token).is_none() {
            return;
        }
        if peer_state.is_connected || role == Role::Endpoint || matches!(fault, Fault::Protocol(_))
        {
            return self.end(peer, fault, subscriber);
        }
        self.give_up_call(peer, fault, may_pass, subscriber);
    }

    /// Handles the failure of a peer's current control socket before it had a channel: dials again,
    /// or answers the peer's own offer.
    pub(super) fn give_up_call(
        &mut self,
        peer: PeerId,
        fault: Fault,
        may_pass: bool,
        subscriber: &dyn Subscriber,
    ) {
        let peer_state = self.peers.entry(peer).or_default();
        let crossed = peer_state.crossed.take();
        match self.dialers.get_mut(&Purpose::Peer(peer)) {
            Some(dialer) => {
                dialer.note_failure(fault, may_pass);
                dialer.resume();
                self.timers.set(Timer::Dialer(Purpose::Peer(peer)), dialer.next_due());
            }
            None if crossed.is_none() => self.forget(peer),
            None => {}
        }
        crossed.into_iter().for_each(|(token, offer)| self.handle_offer(token, offer, subscriber));
    }

    /// Reports that there is no channel to `peer`, and forgets the attempt to make one.
    pub(super) fn end(&mut self, peer: PeerId, fault: Fault, subscriber: &dyn Subscriber) {
        self.forget(peer);
        if fault.is_final() {
            self.peer_state(peer).has_ended = true;
        }
        subscriber.disconnected(peer, fault);
    }

    /// Closes a control socket whose other end may have a channel, and must not take us for dead.
    pub(super) fn abandon(&mut self, token: u64, is_black_hole: bool) {
        if let Some(ControlSocket { negotiation: control, .. }) = self.controls.get(&token) {
            control.send_or_ignore(&Message::Abandon { is_black_hole });
            // What is still unsent is about to be reported as failed, so it must never arrive.
            control
                .data_socket
                .iter()
                .filter(|_| control.plan.role != Role::Endpoint)
                .for_each(|it| it.discard_on_close());
        }
        self.close(token);
    }

    pub(super) fn close(&mut self, token: u64) {
        let Some(ControlSocket { negotiation: control, .. }) = self.controls.remove(&token) else {
            return;
        };
        self.sessions.remove(&control.session.id());
        self.remove_dialer(Purpose::FollowUp(token));
        for timer in [Timer::Resume, Timer::Deadline, Timer::DataSocket] {
            self.timers.set(timer(token), None);
        }
        self.tokens.poller().remove(&control.socket);
        // A child that is about to `exec` may hold the socket for a while yet.
        control.socket.stream().hang_up();
    }
}

/// Whether a negotiation that ended with `fault`, after we had `offered` a transport, is worth
/// repeating.
fn may_pass(fault: Fault, offered: Option<TransportKind>) -> bool {
    // What an adapter lacks is nearly always locked memory, whose limit does not change.
    matches!(fault, Fault::Died | Fault::Dropped | Fault::Absent | Fault::Path(_))
        || (fault.is_shortage() && !offered.is_some_and(is_adapter))
}
