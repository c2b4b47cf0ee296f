//! Redis's glob rules, on bytes, without recursion.
//!
//! Stars cut a pattern into stretches. The first and the last have only one place in a name. Each of
//! the others takes the earliest that it can, which never spoils a later one's chances.

/// Whether `name` matches `pattern`, as for [`Topic::Pattern`](crate::Topic::Pattern).
pub fn matches(pattern: &[u8], name: &[u8]) -> bool {
    if name.is_empty() {
        // As in Redis, even `*` does not match the empty name.
        return pattern.is_empty();
    }
    let Some((mut pattern, mut name)) = match_start(pattern, name) else { return false };
    while let [b'*', after @ ..] = pattern {
        let (stretch, width);
        (stretch, width, pattern) = next_stretch(after);
        let Some(latest) = name.len().checked_sub(width) else { return false };
        let is_at = |&start: &usize| match_start(stretch, &name[start..]).is_some();
        let start = match pattern {
            [] => Some(latest).filter(is_at),
            _ if is_literal(stretch) => memchr::memmem::find(name, stretch),
            _ => (0..=latest).find(is_at),
        };
        let Some(start) = start else { return false };
        name = &name[start + width..];
    }
    name.is_empty()
}

/// The most steps that [`glob_matches`](crate::glob_matches) takes for each byte of a name, beyond the
/// first. It is 0 unless the pattern has `?`, `[` or `\` between two stars.
pub fn cost(pattern: &[u8]) -> usize {
    let (mut rest, mut cost) = (next_stretch(pattern).2, 0);
    while let [b'*', after @ ..] = rest {
        let stretch;
        (stretch, _, rest) = next_stretch(after);
        if !rest.is_empty() && !is_literal(stretch) {
            cost = cost.max(stretch.len());
        }
    }
    cost
}

/// Whether every name that `inner` matches is sure to match `outer`. It may say no where the answer is yes.
pub fn covers(outer: &[u8], inner: &[u8]) -> bool {
    if is_literal(inner) {
        return matches(outer, inner);
    }
    let prefix = literal_prefix(outer);
    outer == inner || (&outer[prefix.len()..] == b"*" && literal_prefix(inner).starts_with(prefix))
}

/// Matches up to the first star. Returns what is left of both.
#[inline]
fn match_start<'p, 'n>(mut pattern: &'p [u8], mut name: &'n [u8]) -> Option<(&'p [u8], &'n [u8])> {
    while !matches!(pattern, [] | [b'*', ..]) {
        let (true, rest) = match_one(pattern, *name.split_off_first()?) else { return None };
        pattern = rest;
    }
    Some((pattern, name))
}

/// The pattern up to its first star, how many bytes that matches, and the rest.
fn next_stretch(pattern: &[u8]) -> (&[u8], usize, &[u8]) {
    let (mut rest, mut width) = (pattern, 0);
    while !matches!(rest, [] | [b'*', ..]) {
        (rest, width) = (match_one(rest, 0).1, width + 1);
    }
    (&pattern[..pattern.len() - rest.len()], width, rest)
}

/// Whether the first element of `pattern` matches `byte`, and the rest.
#[inline]
fn match_one(pattern: &[u8], byte: u8) -> (bool, &[u8]) {
    match pattern {
        [] => (false, pattern),
        [b'?', rest @ ..] => (true, rest),
        [b'[', b'^', class @ ..] => match_class(class, byte, false),
        [b'[', class @ ..] => match_class(class, byte, true),
        [b'\\', literal, rest @ ..] | [literal, rest @ ..] => (*literal == byte, rest),
    }
}

fn match_class(mut class: &[u8], byte: u8, wanted: bool) -> (bool, &[u8]) {
    let mut found = false;
    loop {
        let (hit, rest) = match class {
            [b'\\', literal, rest @ ..] => (*literal == byte, rest),
            [] => return (found == wanted, class),
            [b']', rest @ ..] => return (found == wanted, rest),
            // Redis compares C `char`s, which are signed where it is mostly run.
            [from, b'-', to, rest @ ..] => {
                let (from, to) = (*from as i8, *to as i8);
                ((from.min(to)..=from.max(to)).contains(&(byte as i8)), rest)
            }
            [literal, rest @ ..] => (*literal == byte, rest),
        };
        found |= hit;
        class = rest;
    }
}

fn is_literal(pattern: &[u8]) -> bool {
    !pattern.iter().any(is_special)
}

fn is_special(byte: &u8) -> bool {
    b"*?[\\".contains(byte)
}

/// Bytes that every matching name starts with.
pub(crate) fn literal_prefix(pattern: &[u8]) -> &[u8] {
    pattern.split(is_special).next().unwrap_or_default()
}

/// A part of a pattern.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Element {
    Star,
    /// Any byte whose bit is set.
    Set(std::sync::Arc<[u128; 2]>),
    Byte(u8),
}

pub(crate) fn elements(mut pattern: &[u8]) -> impl Iterator<Item = Element> {
    std::iter::from_fn(move || {
        let element = match *pattern {
            [] => return None,
            [b'*', ..] => Element::Star,
            [b'?' | b'[', ..] => {
                let mut set = [0; 2];
                let members = (0..=255).filter(|&byte| match_one(pattern, byte).0);
                members.for_each(|byte| set[usize::from(byte / 128)] |= 1 << (byte % 128));
                Element::Set(set.into())
            }
            [b'\\', byte, ..] | [byte, ..] => Element::Byte(byte),
        };
        pattern = match_one(pattern, 0).1;
        Some(element)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn follows_redis() {
        for (pattern, name, expected) in [
            ("*", "", false),
            ("", "", true),
            ("", "a", false),
            ("a*", "a", true),
            ("*a*b", "xaxbxb", true),
            ("*a*b", "xaxbx", false),
            ("h?llo", "hello", true),
            ("h?llo", "hllo", false),
            ("h[ae]llo", "hallo", true),
            ("h[^e]llo", "hello", false),
            ("[z-a]", "m", true),
            ("[]", "]", false),
            ("[\\]]", "]", true),
            ("[ab", "b", true),
            ("\\*", "*", true),
            ("\\*", "a", false),
            ("a\\", "a\\", true),
        ] {
            assert_eq!(matches(pattern.as_bytes(), name.as_bytes()), expected, "{pattern} on {name}");
        }
    }

    #[test]
    fn only_wildcards_between_stars_cost() {
        assert_eq!(["a?b*[cd]", "*abc*", "*a?*b[cd]*", "[*]?[*]"].map(|glob| cost(glob.as_bytes())), [0, 0, 5, 0]);
    }

    #[test]
    fn many_stars_do_not_take_exponential_time() {
        assert!(!matches(("a*".repeat(500) + "b").as_bytes(), &[b'a'; 4096]));
    }

    #[test]
    fn every_match_has_the_literal_prefix_and_matches_what_covers_it() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut text = |alphabet: &[u8]| -> Vec<u8> {
            (0..random.usize(..6)).map(|_| alphabet[random.usize(..alphabet.len())]).collect()
        };
        let mut matched = 0;
        for _ in 0..200_000 {
            let (pattern, name) = (text(b"ab**?[]^-\\"), text(b"aabb*]\\"));
            if matches(&pattern, &name) {
                assert!(name.starts_with(literal_prefix(&pattern)));
                let outer = text(b"aab**?\\");
                assert!(!covers(&outer, &pattern) || matches(&outer, &name));
                matched += 1;
            }
        }
        assert!(matched > 1000);
    }
}
