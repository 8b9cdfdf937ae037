//! Writes the trait, the client and the server of a service.

use proc_macro2::{Group, Span, TokenStream, TokenTree};
use quote::{format_ident, quote, quote_spanned};
use syn::{Attribute, Ident, ItemTrait, TraitItem, ext::IdentExt, parse_quote, spanned::Spanned};

use crate::model::{Method, Service, without_markers};

pub(crate) fn service(service: &Service<'_>) -> TokenStream {
    let (definition, client, server) = (definition(service), client(service), server(service));
    quote!(#definition #client #server)
}

fn runtime() -> TokenStream {
    quote!(::verbline::generated)
}

/// The user's trait, with futures that are `Send`.
fn definition(service: &Service<'_>) -> ItemTrait {
    let mut definition = service.item.clone();
    definition.supertraits.push(parse_quote!(::core::marker::Send));
    definition.supertraits.push(parse_quote!(::core::marker::Sync));
    definition.supertraits.push(parse_quote!('static));
    definition.items = Vec::from_iter(service.methods.iter().map(|method| {
        let (mut item, output) = (method.item.clone(), &method.output);
        item.sig.asyncness = None;
        item.sig.output =
            parse_quote!(-> impl ::core::future::Future<Output = #output> + ::core::marker::Send);
        item.default = item.default.map(|body| parse_quote!({ async move #body }));
        TraitItem::Fn(item)
    }));
    without_markers(definition)
}

/// The types of what a method returns. Each keeps the span of the user's type, so that an error for
/// one that cannot be sent points there.
struct Returned {
    ok: TokenStream,
    error: Option<TokenStream>,
    item: Option<TokenStream>,
}

impl Returned {
    fn of(Method { output, fallible, downloads, .. }: &Method<'_>) -> Self {
        let outcome = quote_spanned!(output.span()=> <#output as ::verbline::generated::Outcome>);
        let ok = quote_spanned!(output.span()=> #outcome::Ok);
        let error = quote_spanned!(output.span()=> #outcome::Err);
        let ok = if *fallible { ok } else { quote!(#output) };
        let item = downloads.then(|| item_of(&ok));
        Self { ok, error: fallible.then_some(error), item }
    }
}

fn item_of(stream: &(impl quote::ToTokens + Spanned)) -> TokenStream {
    quote_spanned!(stream.span()=> <#stream as ::verbline::generated::Items>::Item)
}

/// The constant that describes a method to core.
fn description(method: &Method<'_>) -> TokenStream {
    let (Method { wire_name, idempotent, output, .. }, rt) = (method, runtime());
    let kind = match () {
        () if method.notifies => quote!(Notification),
        () if method.streams() => quote!(Streaming),
        () => quote!(Unary),
    };
    let values = method.values().map(|(name, ty)| {
        let name = name.unraw().to_string();
        let name = name.trim_start_matches('_');
        quote!((#name, #rt::value::<#ty>))
    });
    let upload = method.upload().map(|(_, ty)| item_of(ty));
    let arguments = values.chain(upload.map(|item| quote!(("", #rt::stream::<#item>))));
    let result = match Returned::of(method) {
        Returned { item: Some(item), error: Some(error), .. } => quote!(stream_or::<#item, #error>),
        Returned { item: Some(item), .. } => quote!(stream::<#item>),
        Returned { item: None, .. } => quote!(value::<#output>),
    };
    quote! {
        #rt::Method::new(#wire_name, #rt::MethodKind::#kind, #idempotent, || {
            #rt::signature(&[#(#arguments),*], #rt::#result)
        })
    }
}

fn client(service: &Service<'_>) -> TokenStream {
    let (ItemTrait { vis, ident, .. }, rt) = (service.item, runtime());
    let client = format_ident!("{ident}Client");
    let doc = format!("Calls a remote [`{ident}`]. Clones share the connection.");
    let methods = service.methods.iter().map(client_method);
    quote! {
        #[doc = #doc]
        #[derive(Clone, Debug)]
        #[allow(dead_code)]
        #vis struct #client(#rt::Connection);

        #[allow(dead_code)]
        impl #client {
            /// Makes calls through `connection`, which other clients may share.
            pub fn new(connection: #rt::Connection) -> Self {
                Self(connection)
            }

            #(#methods)*
        }

        impl ::core::convert::AsRef<#rt::Connection> for #client {
            fn as_ref(&self) -> &#rt::Connection {
                &self.0
            }
        }
    }
}

fn client_method(method: &Method<'_>) -> TokenStream {
    let (Method { item, arguments, output, .. }, rt) = (method, runtime());
    let (name, attributes) =
        (&item.sig.ident, attributes(method, &["cfg", "doc", "allow", "deprecated"]));
    let parameters = arguments.iter().map(|(name, ty)| quote!(#name: #ty));
    let fields = fields(method.values().map(|(name, _)| name));
    let Returned { ok, error, item } = Returned::of(method);
    let exchange = match (&item, &error) {
        _ if method.notifies => quote!(Notify::<_, #output>),
        (None, None) => quote!(Plain::<_, #output>),
        (None, Some(_)) => quote!(Fallible::<_, #output>),
        (Some(item), None) => quote!(Download::<_, #item>),
        (Some(item), Some(error)) => quote!(FallibleDownload::<_, (#item, #error)>),
    };
    let exchange = quote!(#rt::#exchange(#fields, ::core::marker::PhantomData));
    let sent_error = error.clone();
    let error = error.map_or(quote!(#rt::Error), |error| quote!(#rt::CallError<#error>));
    let result = quote!(::core::result::Result<#ok, #error>);
    let (described, description) = (local("VERBLINE_METHOD"), description(method));
    let (future, body) = if method.streams() {
        let none = quote!(::core::option::Option::None::<#rt::Streaming<()>>);
        let upload =
            method.upload().map_or(none, |(name, _)| quote!(::core::option::Option::Some(#name)));
        (
            quote!(#rt::StreamCall<#result>),
            quote!(#rt::call(&self.0, &#described, #exchange, #upload)),
        )
    } else {
        let future = quote!(#rt::Call<'_, impl #rt::Exchange<Output = #result> + use<>>);
        (future, quote!(self.0.call(&#described, #exchange)))
    };
    // Puts the error for a type that cannot be sent on that type.
    let values = method.values().map(|(_, ty)| quote!(#ty));
    let types = values.chain(method.upload().map(|(_, ty)| item_of(ty)));
    let types = types.chain([item.unwrap_or(ok)]).chain(sent_error);
    let bounds = types.map(|ty| quote_spanned!(ty.span()=> #ty: ::verbline::generated::Message));
    quote! {
        #(#attributes)*
        #[inline]
        pub fn #name(&self, #(#parameters),*) -> #future
        where
            #(#bounds,)*
        {
            static #described: #rt::Method = #description;
            #body
        }
    }
}

fn server(service: &Service<'_>) -> TokenStream {
    let (ItemTrait { vis, ident, .. }, rt) = (service.item, runtime());
    let server = format_ident!("{ident}Server");
    let doc =
        format!("Answers calls with an implementation of [`{ident}`]. Pass it to `Node::serve`.");
    let with_cfg = |method, tokens| {
        let cfg = attributes(method, &["cfg"]);
        quote!(#(#cfg)* #tokens)
    };
    let units = service.methods.iter().map(|method| with_cfg(method, quote!(())));
    let descriptions = service.methods.iter().map(|method| with_cfg(method, description(method)));
    let arms = service.methods.iter().map(|method| with_cfg(method, server_arm(ident, method)));
    quote! {
        #[doc = #doc]
        #[allow(dead_code)]
        #vis struct #server<Implementation>(::std::sync::Arc<Implementation>);

        #[allow(dead_code)]
        impl<Implementation: #ident> #server<Implementation> {
            /// Serves `implementation`.
            pub fn new(implementation: Implementation) -> Self {
                Self(::std::sync::Arc::new(implementation))
            }

            /// Serves an implementation that the rest of the program uses too.
            pub fn shared(implementation: ::std::sync::Arc<Implementation>) -> Self {
                Self(implementation)
            }
        }

        impl<Implementation: #ident> #rt::Service for #server<Implementation> {
            fn methods(&self) -> &'static [#rt::Method] {
                static METHODS: [#rt::Method; <[()]>::len(&[#(#units),*])] = [#(#descriptions),*];
                &METHODS
            }

            #[allow(deprecated)]
            fn handler(&self, method: &#rt::Method) -> ::std::boxed::Box<dyn #rt::Handler + '_> {
                match method.name() {
                    #(#arms)*
                    other => ::core::panic!("{} is not a method of this service", other),
                }
            }
        }
    }
}

fn server_arm(service: &Ident, method: &Method<'_>) -> TokenStream {
    let (wire_name, name, rt) = (&method.wire_name, &method.item.sig.ident, runtime());
    let (implementation, result) = (local("this"), local("result"));
    let mut arguments: Vec<_> =
        (0..method.arguments.len()).map(|at| local(&format!("a{at}"))).collect();
    let run = quote!(#service::#name(#implementation, #(#arguments),*));
    let upload = method.upload.map(|at| arguments.remove(at));
    let upload = upload.map_or(quote!(_: #rt::Streaming<()>), |name| quote!(#name));
    let run = match (method.downloads, method.fallible) {
        _ if !method.streams() => run,
        (false, _) => quote!(#rt::upload(move |#upload| #run)),
        (true, true) => quote!(#rt::download(move |#upload| #run)),
        (true, false) => {
            let ok = quote!(::core::result::Result::Ok::<_, ()>(#run.await));
            quote!(#rt::download(move |#upload| async move { #ok }))
        }
    };
    let field = match method.fallible && !method.downloads {
        true => quote!(::core::result::Result::map(#result, #rt::Field)),
        false => quote!(#rt::Field(#result)),
    };
    let to_wire = match method.streams() {
        true => quote!(|#result| ::core::result::Result::map(#result, |#result| #field)),
        false => quote!(|#result| ::core::result::Result::Ok(#field)),
    };
    let fields = fields(&arguments);
    let handler = shown_at(name.span(), quote!(#rt::handler(move |#fields| #run, #to_wire)));
    quote! {
        #wire_name => {
            let #implementation = &*self.0;
            #handler
        }
    }
}

/// Makes errors in `tokens` point at `place`, and not at the attribute. Names resolve as before.
fn shown_at(place: Span, tokens: TokenStream) -> TokenStream {
    let moved = |mut token: TokenTree| {
        let span = token.span().located_at(place);
        if let TokenTree::Group(group) = &token {
            token = Group::new(group.delimiter(), shown_at(place, group.stream())).into();
        }
        token.set_span(span);
        token
    };
    tokens.into_iter().map(moved).collect()
}

fn local(name: &str) -> Ident {
    Ident::new(name, Span::mixed_site())
}

/// Nested pairs, as an expression or a pattern. They encode as a tuple does, at any length.
fn fields<'a>(
    names: impl IntoIterator<Item = &'a Ident, IntoIter: DoubleEndedIterator>,
) -> TokenStream {
    let rt = runtime();
    names.into_iter().rfold(quote!(()), |rest, name| quote!((#rt::Field(#name), #rest)))
}

fn attributes<'a>(method: &Method<'a>, names: &[&str]) -> Vec<&'a Attribute> {
    let is_named =
        |attribute: &&Attribute| names.iter().any(|name| attribute.path().is_ident(name));
    method.item.attrs.iter().filter(is_named).collect()
}
