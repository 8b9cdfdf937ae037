//! A server, against an admitted client that breaks the protocol.

use crate::{
    dice::Dice,
    rogue::{CANCEL, Goodbyes, LENGTHS, REQUEST, Rogue, Terms},
    service::METHODS,
    world::{MAX_CALLS, SERVER, World},
};

pub fn check(bytes: &[u8]) -> Goodbyes {
    let mut rogue = Rogue::new(Dice::new(bytes));
    World::endure(rogue.dice.any(), None, |world| {
        let (mut session, mut epoch) = (None, 0);
        while !rogue.dice.is_spent() {
            if !rogue.is_linked() || rogue.dice.one_in(64) {
                epoch += 1;
                session = join(&mut rogue, world, session, epoch);
            }
            rogue.act(world, &mut compose);
        }
        rogue.end = None;
    });
    rogue.goodbyes
}

/// Returns the session that the server welcomes it to.
fn join(
    rogue: &mut Rogue<'_>,
    world: &mut World,
    session: Option<u128>,
    epoch: u32,
) -> Option<u128> {
    let resumed = session.filter(|_| rogue.dice.one_in(2));
    if resumed.is_none() {
        rogue.received = 0;
    }
    let resume = resumed.map(|session| (session, rogue.dice.mostly(rogue.received)));
    let seat = (rogue.terms(), rogue.dice.mostly(epoch), resume);
    // Its class, and no wish, node, secret or encryption.
    let (join, end) = ((seat, "default", [0_u8; 4]), world.network.dial(SERVER));
    let welcome = rogue.greet(world, end, join)?;
    let (_, _, session, received): (u8, Terms, u128, u32) = postcard::from_bytes(&welcome).unwrap();
    rogue.sent = received;
    Some(session)
}

/// Call numbers repeat, whether or not they were answered.
fn compose(rogue: &mut Rogue<'_>) -> Vec<Vec<u8>> {
    let call = rogue.dice.below(MAX_CALLS) as u32;
    if rogue.dice.one_in(4) {
        return vec![rogue.frame(CANCEL, call, &[])];
    }
    if rogue.dice.one_in(3) {
        return rogue.extra(call);
    }
    // 0 announces an envelope.
    let id = METHODS.get(rogue.dice.below(4)).map(|method| method.id().unwrap());
    let mut body = id.unwrap_or_else(|| rogue.dice.pick(&[0, 9])).to_le_bytes().to_vec();
    if rogue.dice.one_in(4) {
        body.splice(..0, envelope(rogue));
    }
    let choices = rogue.dice.pick(&[2, 5, LENGTHS.len()]);
    body.resize(rogue.dice.pick(&LENGTHS[..choices]), 7);
    rogue.message(REQUEST, call, &body)
}

/// With a timeout from none at all to more than a clock can hold, a trace and metadata.
fn envelope(rogue: &mut Rogue<'_>) -> Vec<u8> {
    let timeout =
        (rogue.dice.pick(&[0, 1, u64::MAX]), rogue.dice.pick(&[0, 999_999_999, u32::MAX]));
    let (trace, metadata) =
        ((1_u128, 1_u64, true), vec![("k", "v"); rogue.dice.pick(&[0, 1, 1100])]);
    let timeout = rogue.dice.pick(&[None, Some(timeout), Some(timeout)]);
    postcard::to_stdvec(&([0_u8; 8], timeout, Some(trace), Some(metadata))).unwrap()
}
