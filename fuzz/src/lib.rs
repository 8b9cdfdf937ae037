//! The checks of the crates' own seeded tests, for the fuzz targets to call.

#[path = "../../transport-ib/src/any_private_data.rs"]
pub mod any_private_data;
#[path = "../../core/tests/bad_input/at_client.rs"]
pub mod at_client;
#[path = "../../core/tests/bad_input/at_server.rs"]
pub mod at_server;
#[path = "../../rpc/tests/bad_input/decoder.rs"]
pub mod decoder;
#[path = "../../core/tests/bad_input/dice.rs"]
mod dice;
#[path = "../../core/tests/bad_input/extras.rs"]
mod extras;
#[path = "../../transport-ib/src/greeting.rs"]
mod greeting;
#[path = "../../core/tests/bad_input/handshake.rs"]
pub mod handshake;
#[path = "../../core/tests/bad_input/key_file.rs"]
pub mod key_file;
#[path = "../../core/tests/bad_input/network.rs"]
mod network;
#[path = "../../transport-shm/tests/links/node.rs"]
mod node;
#[path = "../../core/tests/bad_input/rogue.rs"]
mod rogue;
#[path = "../../transport-shm/tests/links/scribbler.rs"]
pub mod scribbler;
#[path = "../../core/tests/bad_input/service.rs"]
mod service;
#[path = "../../core/tests/bad_input/world.rs"]
mod world;
