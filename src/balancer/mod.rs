//! A client over a changing set of servers.

mod monitor;
mod roster;
mod route;

use std::sync::Arc;

use verbline_core::{Class, Connection, Error, ErrorKind};

pub use self::roster::ServerStatus;
use self::{monitor::Monitor, roster::Roster, route::Balanced};
use crate::{Node, address::Written};

/// A set of servers that share the calls of one [`Connection`]. Clones are handles to the same set.
///
/// A call goes to the less busy of two servers that are picked at random from those that are well.
/// If it fails where another server could do better, and sending it again is safe, it goes to
/// another within the same deadline. With no server available it waits for one.
///
/// Its connections and health checks end when its handles and its connection are all dropped.
///
/// ```
/// # use verbline::Node;
/// #[verbline::service]
/// trait Prices {
///     #[idempotent]
///     async fn quote(&self) -> u32;
/// }
/// # struct Book;
/// # impl Prices for Book { async fn quote(&self) -> u32 { 7 } }
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), verbline::Error> {
/// # let (node, mut addresses) = (Node::start().await?, Vec::new());
/// # node.serve(PricesServer::new(Book))?;
/// # for _ in 0..2 { addresses.push(node.listen("127.0.0.1:0").await?) }
/// let servers = node.balancer("prices");
/// servers.replace(&addresses)?;
/// let prices = PricesClient::new(servers.connection());
/// assert_eq!(prices.quote().await?, 7);
/// servers.remove(&addresses[0]);
/// assert_eq!(prices.quote().await?, 7);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Balancer {
    node: Node,
    class: Arc<str>,
    roster: Arc<Roster>,
    connection: Connection,
}

impl Node {
    /// An empty set of servers. Errors call it `name`.
    pub fn balancer(&self, name: &str) -> Balancer {
        self.balancer_in(Class::DEFAULT, name)
    }

    /// An empty set of servers, whose connections are in a traffic [`Class`].
    pub fn balancer_in(&self, class: &str, name: &str) -> Balancer {
        let roster = Arc::<Roster>::default();
        let route = Balanced { node: self.core.clone(), name: name.into(), roster: roster.clone() };
        let connection = self.core.route(name, route);
        Balancer { node: self.clone(), class: class.into(), roster, connection }
    }
}

impl Balancer {
    /// The connection for generated clients. It follows every later change to the set.
    pub fn connection(&self) -> Connection {
        self.connection.clone()
    }

    /// Adds the server at `address`, unless it is in the set, and connects in the background. It
    /// fails only if the address is malformed.
    pub fn add(&self, address: impl AsRef<str>) -> Result<(), Error> {
        self.change(&[address.as_ref()], |_| true)
    }

    /// Sends no more calls to the server that was added as `address`. Those that it has go on.
    pub fn remove(&self, address: impl AsRef<str>) {
        self.roster.change(&[], |known| known != address.as_ref());
    }

    /// Makes these the servers, and keeps the connections to those that stay. If an address is
    /// malformed, nothing changes.
    pub fn replace(&self, addresses: impl IntoIterator<Item: AsRef<str>>) -> Result<(), Error> {
        let addresses = Vec::from_iter(addresses);
        let mut addresses = Vec::from_iter(addresses.iter().map(AsRef::as_ref));
        addresses.sort_unstable();
        self.change(&addresses, |known| addresses.binary_search(&known).is_ok())
    }

    /// Looks up the host name in `address`, and [replaces](Self::replace) the servers with one for
    /// each of its IP addresses. Call it again to follow the name. If it fails, nothing changes.
    pub async fn resolve(&self, address: impl AsRef<str>) -> Result<(), Error> {
        let address = address.as_ref();
        let resolved = async {
            let Written::Host(scheme, host) = Written::parse(address, self.node.core.settings())?
            else {
                return Err(Error::new(ErrorKind::Config, "it has no host name"));
            };
            let scheme = scheme.map_or(String::new(), |scheme| format!("{scheme}://"));
            let sockets = self.node.spawn(host.look_up()).await??;
            self.replace(sockets.iter().map(|socket| format!("{scheme}{socket}")))
        };
        resolved.await.map_err(|error| error.context(format_args!("cannot resolve {address}")))
    }

    /// How each server stands, in the order of their addresses.
    pub fn servers(&self) -> Vec<ServerStatus> {
        self.roster.statuses()
    }

    fn change(&self, add: &[&str], keep: impl Fn(&str) -> bool) -> Result<(), Error> {
        for address in add {
            Written::parse(address, self.node.core.settings())
                .map_err(|error| error.context(format_args!("cannot add {address}")))?;
        }
        for (server, removed) in self.roster.change(add, keep) {
            let (node, class) = (self.node.clone(), self.class.clone());
            let monitor = Monitor { node, class, server, roster: Arc::downgrade(&self.roster) };
            self.node.spawn(monitor.run(removed));
        }
        Ok(())
    }
}
