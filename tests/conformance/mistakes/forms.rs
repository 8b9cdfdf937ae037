use verbline::Streaming;

#[verbline::service]
trait Generic<T> {}
//           ^ cannot be generic

#[verbline::service(title = "x")]
//                  ^ the only option
trait Misspelt {}

#[verbline::service]
trait Methods {
    const LIMIT: u8;
//  ^ only methods
    fn blocking(&self);
//  ^ `async fn`
    async fn exclusive(&mut self);
//                     ^ take `&self`
    async fn borrowing(&self, text: &str);
//                                  ^ owned
    async fn new(&self);
//           ^ another name
    async fn merge(&self, a: Streaming<u8>, b: Streaming<u8>);
//                                             ^ at most one stream
    #[notification]
    async fn answering(&self) -> u8;
//                               ^ returns nothing
    #[notification]
    async fn pouring(&self, items: Streaming<u8>);
//                                 ^ cannot take a stream
    #[idempotent(always)]
//  ^ no arguments
    async fn marked(&self);
}
