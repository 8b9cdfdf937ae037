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
    let (join, end) =
        ((rogue.terms(), rogue.dice.mostly(epoch), resume), world.network.dial(SERVER));
    let welcome = rogue.greet(world, end, join)?;
    let (_, session, received): (Terms, u128, u32) = postcard::from_bytes(&welcome).unwrap();
    rogue.sent = received;
    Some(session)
}

/// Call numbers repeat, whether or not they were answered.
fn compose(rogue: &mut Rogue<'_>) -> Vec<Vec<u8>> {
    let call = rogue.dice.below(MAX_CALLS) as u32;
    if rogue.dice.one_in(4) {
        return vec![rogue.frame(CANCEL, call, &[])];
    }
    let name = METHODS.get(rogue.dice.below(4)).map_or("unknown", |method| method.name());
    let mut body = fnv1a(name).to_le_bytes().to_vec();
    let choices = rogue.dice.pick(&[2, 5, LENGTHS.len()]);
    body.resize(rogue.dice.pick(&LENGTHS[..choices]), 7);
    rogue.message(REQUEST, call, &body)
}

fn fnv1a(name: &str) -> u64 {
    let mix = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3);
    name.bytes().fold(0xcbf2_9ce4_8422_2325, mix)
}
