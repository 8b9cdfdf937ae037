//! Deadlines for futures that may be polled outside any tokio runtime.

use std::{pin::pin, time::Instant};

use futures_util::future::{Either, select};
use tokio::{sync::oneshot, time};
use verbline_core::{Error, Node};

/// The output of `future`, or `None` if `deadline` comes first. It fails if the node shuts down.
pub(crate) async fn before<T>(
    node: &Node,
    deadline: Instant,
    future: impl Future<Output = T>,
) -> Result<Option<T>, Error> {
    match select(pin!(future), pin!(sleep_until(node, deadline))).await {
        Either::Left((output, _)) => Ok(Some(output)),
        Either::Right((slept, _)) => slept.map(|()| None),
    }
}

/// On the node's timer, which is there whatever polls this, and ends with the node.
async fn sleep_until(node: &Node, deadline: Instant) -> Result<(), Error> {
    // Relative, since a test may have paused tokio's clock.
    let left = deadline.saturating_duration_since(Instant::now());
    let (_wanted, unwanted) = oneshot::channel::<()>();
    node.spawn(async move { _ = time::timeout(left, unwanted).await }).await
}
