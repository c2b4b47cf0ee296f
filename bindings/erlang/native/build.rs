//! Purging the stub module closes this library, while its threads may still be running.

fn main() {
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
}
