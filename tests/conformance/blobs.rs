//! Long byte strings, which travel beside the encoding of a message.

use serde::{Deserialize, Serialize};
use verbline::{Bytes, CallError};

use crate::support::{pattern, rig::Rig};

/// Around the length from which a byte string travels apart.
const LENGTHS: [usize; 6] = [0, 1, 16_383, 16_384, 16_385, 70_000];

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Image(Vec<u8>);

#[verbline::service(name = "Store")]
trait Plain {
    async fn join(&self, a: Vec<u8>, mark: u8, b: Option<Bytes>, c: Option<Vec<u8>>) -> Bytes {
        [a, vec![mark], b.unwrap_or_default().into(), c.unwrap_or_default()].concat().into()
    }
    async fn check(&self, bytes: Bytes, passes: bool) -> Result<Option<Vec<u8>>, Vec<u8>> {
        if passes { Ok(Some(bytes.into())) } else { Err(bytes.into()) }
    }
}

/// The same shapes, in types that are not known to be byte strings.
#[verbline::service(name = "Store")]
trait Wrapped {
    async fn join(&self, a: Image, mark: u8, b: Option<Image>, c: Option<Box<[u8]>>) -> Image {
        let b = b.map_or_else(Vec::new, |image| image.0);
        Image([a.0, vec![mark], b, c.unwrap_or_default().into()].concat())
    }
    async fn check(&self, image: Image, passes: bool) -> Result<Option<Image>, Image> {
        if passes { Ok(Some(image)) } else { Err(image) }
    }
}

macro_rules! wide {
    ($($field:ident)+) => {
        #[verbline::service]
        trait Wide {
            #[allow(clippy::too_many_arguments)]
            async fn join(&self, $($field: Vec<u8>),+) -> Vec<u8> {
                [$($field),+].concat()
            }
        }

        pub async fn a_call_may_have_more_byte_strings_than_travel_apart(rig: &Rig) {
            let (server, _node, client) = rig.trio(WideClient::new).await;
            server.node.serve(WideServer::new(Store)).unwrap();
            let mut seeds = 0..;
            $(let $field = seeds.next().map(|seed| pattern(16_384 + seed as usize, seed)).unwrap();)+
            let expected = [$(&$field[..]),+].concat();
            assert!(client.join($($field),+).await.unwrap() == expected);
        }
    };
}

wide!(a b c d e f g h i j k l m n o p q r);

struct Store;

impl Plain for Store {}
impl Wrapped for Store {}
impl Wide for Store {}

pub async fn byte_strings_reach_their_fields_whatever_the_other_ends_types(rig: &Rig) {
    for server_wraps in [false, true] {
        let (server, _node, plain) = rig.trio(PlainClient::new).await;
        let wrapped = WrappedClient::new(plain.as_ref().clone());
        match server_wraps {
            false => server.node.serve(PlainServer::new(Store)).unwrap(),
            true => server.node.serve(WrappedServer::new(Store)).unwrap(),
        }
        for (at, len) in LENGTHS.into_iter().enumerate() {
            let [a, b, c] = [0, 1, 3].map(|n| pattern(LENGTHS[(at + n) % LENGTHS.len()], n as u64));
            let joined = plain.join(a.clone(), 9, Some(b.clone().into()), Some(c.clone())).await;
            assert!(joined.unwrap() == [&a[..], &[9], &b, &c].concat(), "{len}");
            let joined = plain.join(Vec::new(), 9, None, Some(a.clone())).await;
            assert!(joined.unwrap() == [&[9], &a[..]].concat(), "{len}");
            let joined = wrapped.join(Image(a.clone()), 9, None, Some(c.clone().into())).await;
            assert!(joined.unwrap().0 == [&a[..], &[9], &c].concat(), "{len}");

            assert!(plain.check(a.clone().into(), true).await.unwrap() == Some(a.clone()));
            assert!(wrapped.check(Image(a.clone()), true).await.unwrap() == Some(Image(a.clone())));
            let refused = plain.check(a.clone().into(), false).await;
            assert!(matches!(refused, Err(CallError::Application(bytes)) if bytes == a));
        }
    }
}
