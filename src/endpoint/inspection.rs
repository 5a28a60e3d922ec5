//! What an endpoint tells `photon-info --pid`.

use super::Connection;
use super::session::Token;
use crate::rma::Page;

/// See [`Client::describe_peer`](crate::rma::Client::describe_peer).
pub(super) fn describe_peer(Connection { link, session, .. }: &Connection, page: &mut Page) {
    page.peer(session.reporter.peer());
    page.operations(link, |token| match token {
        Token::Message => "the program's".to_owned(),
        Token::Transfer(id) => format!("transfer {}", id.0),
        Token::Credit | Token::Goodbye => "the library's own".to_owned(),
    });
    if let Some(blocked) = session.outgoing.obstacle() {
        page.waiting("the next send", blocked.awaited());
    }
    if let count @ 1.. = session.incoming.len() {
        let what = format_args!("the queue of messages (length {count})");
        page.waiting(what, "this program to receive");
    }
}
