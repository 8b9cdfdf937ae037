//! A client and a server, with a relay between them that damages their handshake.

use crate::{
    dice::Dice,
    world::{SERVER, World, poll},
};

const RELAY: &str = "relay";

/// Returns whether the client was admitted.
pub fn check(bytes: &[u8]) -> bool {
    let (mut dice, mut admitted) = (Dice::new(bytes), false);
    let key = dice.any::<bool>().then(|| "a7".repeat(32).parse().unwrap());
    let keyed = key.is_some();
    World::endure(dice.any(), key, |world| {
        let mut connecting = world.connect(RELAY);
        assert!(poll(&mut connecting).is_pending());
        world.settle();
        let ends = [world.network.accept(RELAY).unwrap(), world.network.dial(SERVER)];
        let (mut seen, mut altered, mut repeated) = (Vec::new(), false, false);
        for from in [0, 1, 0, 1] {
            let Some(original) = ends[from].receive() else { break };
            seen.push(original.clone());
            let mut packet = original.clone();
            match dice.below(8) {
                5 => packet = seen[dice.below(seen.len())].clone(),
                6 | 7 => (0..=dice.below(3)).for_each(|_| dice.damage(&mut packet)),
                _ => {}
            }
            altered |= packet != original;
            let copies = if dice.one_in(8) { dice.pick(&[0, 2, 3, 1000]) } else { 1 };
            repeated |= copies != 1;
            (0..copies).for_each(|_| ends[1 - from].send(packet.clone()));
            world.settle();
        }
        admitted = world.finish(connecting).is_ok();
        assert!(admitted || altered || repeated, "an intact handshake failed");
        assert!(!(admitted && altered && keyed), "a key did not protect the handshake");
    });
    admitted
}
