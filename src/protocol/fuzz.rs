//! See [`crate::fuzzing`].

use zerocopy::IntoBytes;

use super::Limits;
use super::books::Books;
use super::requests::{Class, Request};
use crate::error::Fault;
use crate::fuzzing::{Input, Victim};
use crate::transport::{Record, Sink};

pub fn records(mut input: Input<'_>) {
    let victim = Victim::new();
    let limits = Limits {
        id_len: 8,
        eager_len: None,
        packed_len: 0,
        requests: 4,
        unreceived: 1 << 20,
        request_slots: 4,
    };
    let mut books = Books::new(&limits, 4, victim.registry);
    for class in [Class::Posted, Class::Transfer] {
        books.requests.add(Request::awaiting(class, 0, 0)).unwrap();
    }
    while !input.is_spent() {
        let (kind, word, place) = (input.byte() % 22, input.number(), victim.place(&mut input));
        let place = [place.address, place.key.id, place.key.token];
        let body = [input.choose(&[&[], place.as_bytes()]), input.piece()].concat();
        // An error would end the link, but must not have harmed the books either.
        let _ = books.received(&Record { kind, word, body: body[..].into() });
    }
    books.fail_all(Fault::Died);
    assert_eq!(books.live(), 2);
    victim.check_guards();
}
