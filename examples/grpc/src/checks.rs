//! Calls that strain a transport, and what must come of each.

use std::{pin::pin, time::Duration};

use anyhow::{Result, bail, ensure};
use futures::{
    TryStreamExt,
    channel::mpsc,
    future::{Either, select, try_join_all},
    stream,
};
use tonic::{Code, Request, transport::Channel};

use crate::service::{Message, Mirror, MirrorClient};

type Client = MirrorClient<Channel>;

pub async fn run(client: Client, server: &Mirror) -> Result<()> {
    echo(client.clone(), message(0, 0)).await?;
    // Each is longer than a packet and than a stream's first window.
    try_join_all((0..6).map(|seed| echo(client.clone(), message(seed, 150_000)))).await?;
    stream_both_ways(client.clone()).await?;
    cancel_a_stream(client.clone()).await?;
    cancel_a_call(client.clone(), server).await?;
    time_out(client.clone(), server).await?;
    echo(client, message(1, 32)).await
}

pub fn message(seed: usize, len: usize) -> Message {
    Message { payload: (seed..seed + len).map(|at| (at % 251) as u8).collect() }
}

pub async fn echo(mut client: Client, message: Message) -> Result<()> {
    ensure!(*client.echo(message.clone()).await?.get_ref() == message, "an echo differs");
    Ok(())
}

async fn stream_both_ways(mut client: Client) -> Result<()> {
    let messages = Vec::from_iter((0..20).map(|seed| message(seed, seed * 1000)));
    let echoes = client.echo_each(stream::iter(messages.clone())).await?.into_inner();
    ensure!(echoes.try_collect::<Vec<_>>().await? == messages, "a stream's echo differs");
    Ok(())
}

async fn cancel_a_stream(mut client: Client) -> Result<()> {
    let (sender, messages) = mpsc::unbounded();
    let mut echoes = client.echo_each(messages).await?.into_inner();
    for seed in 0..3 {
        sender.unbounded_send(message(seed, 10))?;
        ensure!(echoes.message().await? == Some(message(seed, 10)), "a turn's echo differs");
    }
    drop(echoes);
    Ok(())
}

async fn cancel_a_call(mut client: Client, server: &Mirror) -> Result<()> {
    let call = Box::pin(client.hang(Message::default()));
    match select(call, pin!(server.arrived.notified())).await {
        Either::Left((outcome, _)) => bail!("a call that hangs gave {outcome:?}"),
        Either::Right(((), call)) => drop(call),
    }
    server.hanging.closed().await;
    Ok(())
}

async fn time_out(mut client: Client, server: &Mirror) -> Result<()> {
    let mut request = Request::new(Message::default());
    request.set_timeout(Duration::from_millis(20));
    let outcome = client.hang(request).await.map_err(|status| status.code());
    ensure!(
        matches!(outcome, Err(Code::Cancelled | Code::DeadlineExceeded)),
        "a call past its timeout gave {outcome:?}"
    );
    server.hanging.closed().await;
    Ok(())
}
