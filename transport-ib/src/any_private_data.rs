//! What must hold of any private data. The fuzz target `private_data` runs this too.

use crate::greeting::{Greeting, rejection};

const MAGIC: &[u8] = b"vbln";

/// Reads `bytes` as a reason for a rejection, followed by private data.
pub fn check(bytes: &[u8]) {
    let Some((&reason, data)) = bytes.split_first() else { return };
    check_event(reason, data);
    // A fuzzer would not guess the magic.
    check_event(reason, &[MAGIC, data].concat());
}

fn check_event(reason: u8, data: &[u8]) {
    let greeting = Greeting::decode(data);
    assert!(!rejection(reason.into(), greeting).message.is_empty());
    let Some(greeting) = greeting else { return };
    let encoded = greeting.encode();
    assert_eq!(Greeting::decode(&encoded), Some(greeting));
    assert_eq!(Greeting::decode(&data[..encoded.len()]), Some(greeting), "padding has no meaning");
    assert!(data.starts_with(MAGIC));
    if let Greeting::Request { .. } | Greeting::Accept { .. } = greeting {
        assert!(data.starts_with(&encoded), "only our own bytes make a link");
    }
}

#[test]
fn a_damaged_greeting_is_never_misread() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..20_000 {
        let greeting = Greeting::Request { hint: rng.u32(..) };
        let mut bytes = [&[rng.u8(..32)][..], &greeting.encode(), &[0; 4]].concat();
        for _ in 0..rng.u8(..3) {
            let at = rng.usize(..bytes.len());
            bytes[at] = if rng.bool() { rng.u8(..8) } else { rng.u8(..) };
        }
        check(&bytes[..rng.usize(..=bytes.len())]);
    }
}
