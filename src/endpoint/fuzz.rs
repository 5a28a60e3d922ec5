//! See [`crate::fuzzing`].

use zerocopy::IntoBytes;

use super::devices::Offer;
use super::greeting::{Card, Hello};
use super::messages::{Messages, Terms};
use super::{Amount, Options};
use crate::fuzzing::Input;
use crate::secret::Secret;
use crate::transport::Record;

pub fn records(mut input: Input<'_>) {
    const DEPTH: u32 = 3;
    let limit = Amount { messages: DEPTH.into(), bytes: 600 };
    let mut messages = Messages::new(Terms {
        send_depth: DEPTH,
        our_limit: limit,
        their_limit: limit,
        largest_message: 200,
        reads: 1,
    });
    while !input.is_spent() {
        let (kind, body) = (input.byte() % 5, input.piece());
        let words = [body.len() as u64, input.number()];
        let _ = messages.receive(&Record { kind, word: input.choose(&words), body: body.into() });
    }
    let mut room = [0; 200];
    let lens = std::iter::from_fn(|| messages.try_receive((&mut room[..]).into()));
    assert!(lens.take(10).count() <= DEPTH as usize);
}

pub fn greetings(mut input: Input<'_>) {
    let options = Options { secret: Some(Secret::new(b"ours")), ..Options::default() };
    let card =
        Card::new(&options, Offer { verbs: false, tcp: true, max_unreceived: 1 << 20 }, [1; 16]);
    let sound = Hello::new(card, &options, &[2; 16]);
    let mut said = input.spoil(sound.as_bytes().to_vec());
    said.truncate(said.len().saturating_sub(input.byte().saturating_sub(128).into()));
    if let Ok(Some(hello)) = Hello::parse(&said) {
        assert_eq!(hello.answer(card, &options, &[2; 16]).1, said == sound.as_bytes());
        assert!(!hello.answer(card, &options, &[3; 16]).1);
    }
}
