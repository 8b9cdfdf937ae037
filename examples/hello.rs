//! A service, its server and its client.

use serde::{Deserialize, Serialize};
use verbline::{CallError, Node};

#[derive(Debug, Serialize, Deserialize)]
struct UnknownSymbol(String);

#[verbline::service]
trait Prices {
    async fn quote(&self, symbol: String) -> Result<f64, UnknownSymbol>;
}

struct Book;

impl Prices for Book {
    async fn quote(&self, symbol: String) -> Result<f64, UnknownSymbol> {
        if symbol == "ACME" { Ok(41.5) } else { Err(UnknownSymbol(symbol)) }
    }
}

#[tokio::main]
async fn main() -> Result<(), verbline::Error> {
    let server = Node::start().await?;
    server.serve(PricesServer::new(Book))?;
    let address = server.listen("127.0.0.1:0").await?;

    // The client is usually another process, or another host.
    let client = Node::start().await?;
    let prices = PricesClient::new(client.connect(address).await?);
    for symbol in ["ACME", "NOPE"] {
        match prices.quote(symbol.into()).await {
            Ok(price) => println!("{symbol} costs {price}"),
            Err(CallError::Application(unknown)) => println!("{unknown:?}"),
            Err(CallError::Rpc(error)) => return Err(error),
        }
    }
    Ok(())
}
