//! `verbline bench read`, `write`, `atomic` and `grant`.

use anyhow::{Result, ensure};
use clap::Args;

use super::{
    address::Transport,
    load::{Load, MOST_IN_FLIGHT},
    measure::measure,
    memory_operations::{Direction, GrantCycle, Increment, Transfer},
    memory_service::{Slots, WORD},
    report::Measurement,
    session,
};
use crate::units::parse_size;

#[derive(Args)]
pub struct TransferOptions {
    #[command(flatten)]
    pub load: Load,
    /// Move --size as one batch of pieces of this size, at shuffled offsets.
    #[arg(long, value_name = "BYTES", value_parser = parse_size)]
    pub scatter: Option<usize>,
    #[command(flatten)]
    pub session: session::Options,
}

impl TransferOptions {
    pub fn run(&self, direction: Direction) -> Result<Measurement> {
        let Self { load, scatter, .. } = *self;
        let (shape, slots) = (load.shape(0)?, Slots { count: load.in_flight, size: load.size });
        if let Some(piece) = scatter {
            ensure!(
                piece > 0 && slots.size.is_multiple_of(piece),
                "--scatter must divide --size, as in --size 16M --scatter 4K"
            );
            ensure!(
                (slots.size / piece * slots.count) as u64 <= MOST_IN_FLIGHT,
                "over {MOST_IN_FLIGHT} pieces would be in flight; raise --scatter"
            );
        }
        let test = match direction {
            Direction::Read => "read",
            Direction::Write => "write",
        };
        self.session.run(test, |session| async move {
            let transfer = Transfer::new(&session.connection, direction, slots, scatter).await?;
            let tally = measure(&session, transfer, load.in_flight, load.length()).await?;
            Ok(Measurement::new(session.setting, shape, tally))
        })
    }
}

#[derive(Args)]
#[command(mut_arg("size", |size| size.default_value("8").hide(true)))]
pub struct AtomicOptions {
    #[command(flatten)]
    pub load: Load,
    /// Have the server's RDMA adapter apply them, instead of its processor.
    #[arg(long)]
    pub adapter: bool,
    #[command(flatten)]
    pub session: session::Options,
}

impl AtomicOptions {
    pub fn run(&self) -> Result<Measurement> {
        let Self { load, adapter, .. } = *self;
        ensure!(load.size == WORD, "an atomic word has {WORD} bytes, so leave out --size");
        let shape = load.shape(0)?;
        self.session.run("atomic", |session| async move {
            let transport = session.setting.transport;
            ensure!(
                !adapter || transport == Transport::Rdma,
                "--adapter needs --transport rdma, and this connection uses {transport}"
            );
            let increment = Increment::new(&session.connection, adapter).await?;
            let mut tally =
                measure(&session, increment.clone(), load.in_flight, load.length()).await?;
            if tally.errors == 0 {
                tally.first_error = increment.check_total().await.err();
                tally.errors = tally.first_error.is_some().into();
            }
            Ok(Measurement::new(session.setting, shape, tally))
        })
    }
}

#[derive(Args)]
pub struct GrantOptions {
    #[command(flatten)]
    load: Load,
    #[command(flatten)]
    session: session::Options,
}

impl GrantOptions {
    pub fn run(&self) -> Result<Measurement> {
        let (load, shape) = (self.load, self.load.shape(0)?);
        self.session.run("grant", |session| async move {
            let slots = Slots { count: load.in_flight, size: load.size };
            let cycle = GrantCycle::new(&session.connection, slots)?;
            let tally = measure(&session, cycle, load.in_flight, load.length()).await?;
            Ok(Measurement::new(session.setting, shape, tally))
        })
    }
}
