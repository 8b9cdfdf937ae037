//! Nested structs such as a trading service sends. The peers in `benches/peers` include this file,
//! so that both sides of a comparison carry the same values.

use serde::{Deserialize, Serialize};

/// What an order takes in postcard's encoding, on average.
const ORDER_BYTES: usize = 100;
const SYMBOLS: [&str; 5] = ["AAPL", "BRK.B", "ESZ6", "EUR/USD", "7203.T"];
const VENUES: [&str; 3] = ["XNAS", "XLON", "XCME"];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Batch {
    pub sequence: u64,
    pub orders: Vec<Order>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Order {
    id: u64,
    sent_at_ns: u64,
    account: Account,
    symbol: String,
    side: Side,
    pricing: Pricing,
    quantity: u32,
    fills: Vec<Fill>,
    note: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Account {
    firm: u32,
    desk: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Side {
    Buy,
    Sell,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Pricing {
    Market,
    Limit(f64),
    Stop { trigger: f64, limit: f64 },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Fill {
    venue: String,
    price: f64,
    quantity: u32,
    at_ns: u64,
}

impl Batch {
    /// About `bytes` long when encoded, with at least one order. Always the same for one size.
    pub fn of_size(bytes: usize) -> Self {
        Self { sequence: 1, orders: (1..=(bytes / ORDER_BYTES).max(1)).map(order).collect() }
    }
}

fn order(number: usize) -> Order {
    let sent_at_ns = 1_800_000_000_000_000_000 + 1_237 * number as u64;
    let price = 100.0 + (number % 400) as f64 / 4.0;
    let fill = |nth: usize| Fill {
        venue: VENUES[(number + nth) % VENUES.len()].into(),
        price,
        quantity: 100 * (1 + nth as u32),
        at_ns: sent_at_ns + 50_000 * nth as u64,
    };
    Order {
        id: 7_000_000_000 + number as u64,
        sent_at_ns,
        account: Account {
            firm: 40_000 + number as u32 % 50,
            desk: format!("equities-{}", number % 8),
        },
        symbol: SYMBOLS[number % SYMBOLS.len()].into(),
        side: if number.is_multiple_of(2) { Side::Buy } else { Side::Sell },
        pricing: match number % 4 {
            0 => Pricing::Market,
            3 => Pricing::Stop { trigger: price - 1.0, limit: price },
            _ => Pricing::Limit(price),
        },
        quantity: 100 * (6 + number as u32 % 20),
        fills: (0..=number % 3).map(fill).collect(),
        note: number.is_multiple_of(5).then(|| "work until the close".into()),
    }
}
