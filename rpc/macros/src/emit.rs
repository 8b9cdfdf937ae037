//! Writes the trait, the client and the server of a service.

use proc_macro2::{Span, TokenStream};
use quote::{format_ident, quote, quote_spanned};
use syn::{Attribute, Ident, ItemTrait, TraitItem, parse_quote, spanned::Spanned};

use crate::model::{Method, Service};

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
    definition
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
    let (Method { item, wire_name, arguments, output, .. }, rt) = (method, runtime());
    let (name, attributes) = (&item.sig.ident, attributes(method, &["cfg", "doc", "allow"]));
    let parameters = arguments.iter().map(|(name, ty)| quote!(#name: #ty));
    let fields = fields(arguments.iter().map(|(name, _)| name));
    let (exchange, ok, error) = if method.fallible {
        let outcome = quote!(<#output as #rt::Outcome>);
        (quote!(Fallible), quote!(#outcome::Ok), quote!(#rt::CallError<#outcome::Err>))
    } else {
        (quote!(Plain), quote!(#output), quote!(#rt::Error))
    };
    // Puts the error for a type that cannot be sent on that type.
    let types = arguments.iter().map(|(_, ty)| *ty).chain([output]);
    let bounds = types.map(|ty| quote_spanned!(ty.span()=> #ty: ::verbline::generated::Message));
    quote! {
        #(#attributes)*
        #[inline]
        pub fn #name(&self, #(#parameters),*) -> #rt::Call<
            '_,
            impl #rt::Exchange<Output = ::core::result::Result<#ok, #error>> + use<>,
        >
        where
            #(#bounds,)*
        {
            self.0.call(
                const { &#rt::Method::named(#wire_name) },
                #rt::#exchange::<_, #output>(#fields, ::core::marker::PhantomData),
            )
        }
    }
}

fn server(service: &Service<'_>) -> TokenStream {
    let (ItemTrait { vis, ident, .. }, rt) = (service.item, runtime());
    let server = format_ident!("{ident}Server");
    let doc =
        format!("Answers calls with an implementation of [`{ident}`]. Pass it to `Node::serve`.");
    let names = service.methods.iter().map(|method| {
        let (cfg, wire_name) = (attributes(method, &["cfg"]), &method.wire_name);
        quote!(#(#cfg)* #rt::Method::named(#wire_name))
    });
    let arms = service.methods.iter().map(|method| server_arm(ident, method));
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
                const { &[#(#names),*] }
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
    let (cfg, wire_name, rt) = (attributes(method, &["cfg"]), &method.wire_name, runtime());
    let name = &method.item.sig.ident;
    let local = |name: &str| Ident::new(name, Span::mixed_site());
    let arguments: Vec<_> =
        (0..method.arguments.len()).map(|at| local(&format!("a{at}"))).collect();
    let (fields, implementation, result) = (fields(&arguments), local("this"), local("result"));
    let to_wire = if method.fallible {
        quote!(|#result| ::core::result::Result::map(#result, #rt::Field))
    } else {
        quote!(#rt::Field)
    };
    quote! {
        #(#cfg)*
        #wire_name => {
            let #implementation = &*self.0;
            #rt::handler(move |#fields| #service::#name(#implementation, #(#arguments),*), #to_wire)
        }
    }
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
