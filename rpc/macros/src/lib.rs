//! The `service` attribute of verbline.
#![forbid(unsafe_code)]

mod emit;
mod model;

use proc_macro::TokenStream;
use syn::{ItemTrait, parse_macro_input};

/// Turns a trait `Name` into a client, `NameClient`, and a server, `NameServer`.
///
/// Each method is an `async fn` that takes `&self`. Its arguments and result are owned types that
/// serde can serialize and deserialize. Implement the trait with plain `async fn`s.
///
/// On the client, a method that returns `Result<T, E>` gives `Result<T, CallError<E>>`, and one
/// that returns any other `T` gives `Result<T, Error>`.
///
/// One argument may be a `Streaming<T>`, and the result may be one, or a `Result` of one.
///
/// | On a method | Meaning |
/// |---|---|
/// | `#[notification]` | The caller does not wait for the handler, which returns nothing |
/// | `#[idempotent]` | Running it twice does no harm, so a balancer may repeat a call that may have run |
///
/// A method travels as `Name.method`, with a fingerprint of its types. `#[service(name = "Other")]` keeps that stable when the trait
/// is renamed, or tells two traits of the same name apart.
#[proc_macro_attribute]
pub fn service(arguments: TokenStream, item: TokenStream) -> TokenStream {
    let mut options = model::Options::default();
    let parser = syn::meta::parser(|meta| options.parse(&meta));
    parse_macro_input!(arguments with parser);
    let item = parse_macro_input!(item as ItemTrait);
    match model::Service::new(&item, options) {
        Ok(service) => emit::service(&service).into(),
        // The trait stays, so that the mistake causes no further errors where it is implemented.
        Err(error) => {
            let (error, item) = (error.into_compile_error(), model::without_markers(item.clone()));
            quote::quote!(#error #item).into()
        }
    }
}
