//! Dials under a made-up clock and network.

use super::*;

const TIMEOUT: Duration = Duration::from_secs(60);
const SECOND: Duration = Duration::from_secs(1);

fn error(number: i32) -> Fault {
    Fault::Connect(OsError(number))
}

fn tcp(host: u8, likelihood: Likelihood) -> Route {
    Route::Tcp { source: None, target: ([192, 0, 2, host], 7000).into(), likelihood }
}

/// What the network does with a call.
#[derive(Clone, Copy)]
enum Answer {
    Silence,
    Failure(Fault),
    Peer,
}

/// Gives how long the dial took, and the route that led to the peer or the reason for giving up.
fn run(
    routes: &[Route],
    is_near: bool,
    network: impl Fn(Route, Duration) -> Answer,
) -> (Duration, Result<Route, Fault>) {
    let began = Instant::now();
    let (mut dial, mut now) =
        (DialSchedule::persistent(routes.into(), is_near, TIMEOUT, began), began);
    for token in 0..100_000 {
        match dial.step(now) {
            Step::Call(route) => match network(route, now - began) {
                Answer::Silence => dial.called(route, Ok(token), now),
                Answer::Failure(fault) => dial.called(route, Err(fault), now),
                Answer::Peer => return (now - began, Ok(route)),
            },
            Step::Wait(until) => now = until.expect("no call has connected"),
            Step::Expire(token) => dial.call_failed(token, error(libc::ETIMEDOUT), now),
            Step::Unanswered(_) => unreachable!("no call has connected"),
            Step::GiveUp(fault) => return (now - began, Err(fault)),
        }
        assert!(dial.attempts.iter().filter_map(Attempt::token).count() <= MOST_CONNECTING);
    }
    panic!("the dial never ends");
}

fn on_another_host(answer: impl Fn(Duration) -> Answer) -> (Duration, Result<Route, Fault>) {
    run(&[Route::Unix, tcp(1, Likelihood::Likely)], false, |route, time| match route {
        Route::Unix => Answer::Failure(error(libc::ECONNREFUSED)),
        Route::Tcp { .. } => answer(time),
    })
}

#[test]
fn what_may_pass_is_tried_until_it_does_or_until_the_time_out() {
    use libc::{EACCES, EADDRNOTAVAIL, EHOSTUNREACH, EMFILE, ENETUNREACH, ENOBUFS, ENOMEM};
    let errors = [ENETUNREACH, EHOSTUNREACH, EACCES, EADDRNOTAVAIL, EMFILE, ENOMEM, ENOBUFS];
    let faults =
        errors.map(error).into_iter().chain([Fault::Declined(OsError(EMFILE)), Fault::Died]);
    for trouble in faults.map(Answer::Failure).chain([Answer::Silence]) {
        let (took, outcome) =
            on_another_host(|time| if time < 50 * SECOND { trouble } else { Answer::Peer });
        assert!(outcome.is_ok() && took < 54 * SECOND, "{outcome:?} after {took:?}");

        let (took, outcome) = on_another_host(|_| trouble);
        let fault = outcome.unwrap_err();
        assert!((TIMEOUT..TIMEOUT + SECOND).contains(&took), "{fault} after {took:?}");
        assert!(fault.is_shortage() || fault.to_string().contains("192.0.2.1:7000"), "{fault}");
        assert!(!fault.is_final());
    }
}

#[test]
fn only_a_refusal_on_this_host_is_a_death_and_either_is_reported_within_a_second() {
    let refusal = Answer::Failure(error(libc::ECONNREFUSED));
    let routes = [tcp(1, Likelihood::Likely), tcp(2, Likelihood::Possible)];
    let (took, outcome) =
        run(&routes, false, |route, _| if route == routes[0] { refusal } else { Answer::Silence });
    let fault = outcome.unwrap_err();
    assert!(took < SECOND && !fault.is_final());
    assert!(fault.to_string().contains("192.0.2.1:7000 (and 1 more"), "{fault}");

    let near = [routes[0], Route::Unix];
    assert_eq!(run(&near, true, |_, _| refusal), (Duration::ZERO, Err(Fault::Absent)));
    let no_tcp = |route, _| if route == Route::Unix { Answer::Peer } else { refusal };
    assert_eq!(run(&near, true, no_tcp).1, Ok(Route::Unix));
}

#[test]
fn a_refusal_at_an_unlikely_address_does_not_cut_an_outage_short() {
    let routes = [tcp(1, Likelihood::Likely), tcp(2, Likelihood::Possible)];
    let network = |route, time| match () {
        () if route == routes[1] => Answer::Failure(error(libc::ECONNREFUSED)),
        () if time < 30 * SECOND => Answer::Silence,
        () => Answer::Peer,
    };
    assert_eq!(run(&routes, false, network).1, Ok(routes[0]));
}

#[test]
fn the_last_of_many_addresses_has_its_turn_soon() {
    let routes = Vec::from_iter((0..=255).map(|host| tcp(host, Likelihood::Possible)));
    let network = |route, _| if route == routes[255] { Answer::Peer } else { Answer::Silence };
    assert!(run(&routes, false, network).0 < 3 * SECOND);
}

#[test]
fn a_stopped_peer_is_waited_for_and_called_again_when_it_resumes() {
    for route in [Route::Unix, tcp(1, Likelihood::Likely)] {
        let began = Instant::now();
        let mut dial = DialSchedule::persistent(vec![route], false, TIMEOUT, began);
        dial.called(route, Ok(1), began);
        dial.connected(1, began);
        let late = began + 10 * TIMEOUT;
        if let Route::Tcp { target, .. } = route {
            assert_eq!(dial.step(late), Step::Unanswered(target));
        }
        assert_eq!(dial.step(late), Step::Wait(None));
        dial.call_failed(1, Fault::Died, late);
        assert_eq!(dial.step(late + SECOND), Step::Call(route));
    }
}
