//! A client, against a server that admits it and then breaks the protocol.

use verbline_core::{Connection, Region, transport::Rights};

use crate::{
    dice::Dice,
    extras::{GRANTED, own_handle},
    rogue::{FAILURE, Goodbyes, LENGTHS, REPLY, Rogue, Terms},
    world::{MAX_CALLS, Pending, TIMEOUT, World, call, poll},
};

const ROGUE: &str = "rogue";
/// The bytes on each side of what the rogue may change.
const MARGIN: usize = 64;

pub fn check(bytes: &[u8]) -> Goodbyes {
    let mut rogue = Rogue::new(Dice::new(bytes));
    World::endure(rogue.dice.any(), None, |world| {
        let mut connecting = world.connect(ROGUE);
        assert!(poll(&mut connecting).is_pending());
        welcome(&mut rogue, world, false);
        let Ok(connection) = world.finish(connecting) else { return };
        let (mut calls, mut operations, mut _grant) = (Vec::new(), Vec::new(), None);
        let shared = Region::from(vec![0; GRANTED + 2 * MARGIN]).share();
        while !rogue.dice.is_spent() {
            for _ in 0..rogue.dice.below(4).min(2 * MAX_CALLS - calls.len()) {
                calls.push(call(&connection, vec![7; rogue.dice.pick(&LENGTHS)]));
            }
            calls.retain_mut(|call| poll(call).is_pending() && !rogue.dice.one_in(16));
            if rogue.dice.one_in(4) {
                let rights = rogue.dice.pick(&[Rights::READ, Rights::WRITE, Rights::ATOMIC]);
                _grant = shared.grant(&connection.peer(), MARGIN..MARGIN + GRANTED, rights).ok();
            }
            if operations.len() < MAX_CALLS {
                operations.push(operate(&connection, rogue.dice.below(3), rogue.dice.below(3)));
            }
            operations.retain_mut(|it| poll(it).is_pending() && !rogue.dice.one_in(16));
            if !rogue.is_linked() {
                let resumes = rogue.end.is_none() && rogue.dice.any();
                welcome(&mut rogue, world, resumes);
            }
            rogue.exchange(world);
            rogue.act(world, &mut compose);
        }
        calls.into_iter().for_each(|call| drop(world.finish(call)));
        operations.into_iter().for_each(|operation| world.finish(operation));
        for margin in [0, MARGIN + GRANTED] {
            let mut bytes = [1; MARGIN];
            shared.read(margin, &mut bytes).unwrap();
            assert_eq!(bytes, [0; MARGIN], "a write landed outside its grant");
        }
    });
    rogue.goodbyes
}

/// Reads, writes or adds at one of the rogue's grants, which it may not have made.
fn operate(connection: &Connection, grant: usize, kind: usize) -> Pending<()> {
    let remote = connection.peer().open(own_handle(grant));
    Box::pin(async move {
        let mut local = Region::from(vec![0; GRANTED + MARGIN]);
        let margin = local.split_off(GRANTED);
        _ = match kind {
            0 => remote.read(0, &mut local).await,
            1 => remote.write_and_notify(0, &mut local, 7).await,
            _ => remote.fetch_add(0, 1).await.map(drop),
        };
        assert!(local.len() == GRANTED && *margin == [0; MARGIN]);
    })
}

/// Accepts the client's next dial. Whether it `resumes` is a guess, since it does not wait to be asked.
fn welcome(rogue: &mut Rogue<'_>, world: &mut World, resumes: bool) {
    world.wait(TIMEOUT / 10);
    let Some(end) = world.network.accept(ROGUE) else { return };
    if !resumes {
        (rogue.received, rogue.asked) = (0, Vec::new());
    }
    let welcome = (rogue.terms(), 1_u128, rogue.dice.mostly(rogue.received), rogue.dice.mostly(1));
    let Some(join) = rogue.greet(world, end, (0_u8, welcome, None::<u8>)) else { return };
    let (_, _, resume): (Terms, u32, Option<(u128, u32)>) = postcard::from_bytes(&join).unwrap();
    rogue.sent = resume.map_or(0, |(_, received)| received);
}

fn compose(rogue: &mut Rogue<'_>) -> Vec<Vec<u8>> {
    if rogue.dice.one_in(2) {
        return rogue.extra(rogue.asked.last().copied().unwrap_or(0));
    }
    let call = match rogue.asked.len() {
        0 => rogue.dice.below(MAX_CALLS) as u32,
        asked => rogue.asked.swap_remove(rogue.dice.below(asked)),
    };
    if rogue.dice.one_in(4) {
        let body = [rogue.dice.below(12) as u8, 1, 0xff, b'\n'];
        let len = rogue.dice.pick(&[4, 4, 1, 0]);
        return vec![rogue.frame(FAILURE, call, &body[..len])];
    }
    let body = vec![7; rogue.dice.pick(&LENGTHS)];
    rogue.message(REPLY, call, &body)
}
