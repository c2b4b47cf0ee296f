//! Finds the globs that may match a name, in time that does not grow with those that do not.
//!
//! Globs that begin alike share a path. A change copies its path and shares the rest, so a search needs no lock.

use crate::engine::glob::{self, Element};
use foldhash::HashSet;
use std::sync::Arc;

/// A glob is filed under its start, and a star for the rest. That bounds the depth of recursion.
const MAX_ELEMENTS: usize = 256;
const MAX_WILDCARDS: usize = 32;

#[derive(Clone)]
pub(super) struct Node<T> {
    /// Bytes that follow the edge into this node.
    prefix: Box<[u8]>,
    /// In order, so the edges for single bytes come last.
    edges: Vec<(Edge, Arc<Node<T>>)>,
    value: Option<T>,
}

/// `None` ends a glob. The digits of a serial number follow, which tell equal globs apart.
type Edge = Option<Element>;

pub(super) fn key(glob: &[u8], serial: u64) -> Vec<Edge> {
    let (mut key, mut wildcards) = (Vec::new(), 0);
    for element in glob::elements(glob) {
        let is_cut = key.len() == MAX_ELEMENTS || wildcards == MAX_WILDCARDS;
        let edge = Some(if is_cut { Element::Star } else { element });
        if edge != Some(Element::Star) || key.last() != Some(&edge) {
            wildcards += usize::from(!matches!(edge, Some(Element::Byte(_))));
            key.push(edge);
        }
        if is_cut {
            break;
        }
    }
    key.push(None);
    key.extend((0..16).rev().map(|digit| Some(Element::Byte((serial >> (4 * digit)) as u8 & 15))));
    key
}

/// Whether a search finds `glob` for no name but those that match it, and the empty one.
#[inline]
pub(super) fn is_exact(glob: &[u8]) -> bool {
    glob.len() <= MAX_WILDCARDS
}

fn leading_bytes(key: &[Edge]) -> impl Iterator<Item = u8> {
    key.iter().map_while(|edge| if let Some(Element::Byte(byte)) = edge { Some(*byte) } else { None })
}

impl<T: Clone> Node<T> {
    /// A copy of `node` that has `value` under `key`, unless that leaves it empty.
    pub(super) fn with(node: Option<&Self>, key: &[Edge], value: Option<&T>) -> Option<Self> {
        let new = || Self { prefix: leading_bytes(key).collect(), edges: Vec::new(), value: None };
        let mut node = node.cloned().unwrap_or_else(new);
        let shared = leading_bytes(key).zip(&node.prefix).take_while(|(byte, own)| byte == *own).count();
        if let Some((&byte, rest)) = node.prefix[shared..].split_first() {
            let (above, prefix) = (node.prefix[..shared].into(), rest.into());
            let below = Arc::new(Self { prefix, ..node });
            node = Self { prefix: above, edges: vec![(Some(Element::Byte(byte)), below)], value: None };
        }
        match key[shared..].split_first() {
            None => node.value = value.cloned(),
            Some((edge, rest)) => {
                let place = node.edges.binary_search_by(|own| own.0.cmp(edge));
                let old = place.ok().map(|index| node.edges.remove(index).1);
                if let Some(child) = Self::with(old.as_deref(), rest, value) {
                    node.edges.insert(place.unwrap_or_else(|index| index), (edge.clone(), Arc::new(child)));
                }
            }
        }
        (node.value.is_some() || !node.edges.is_empty()).then_some(node)
    }

    pub(super) fn for_each<'a>(&'a self, visit: &mut impl FnMut(&'a T)) {
        self.value.iter().for_each(&mut *visit);
        self.edges.iter().for_each(|(_, child)| child.for_each(visit));
    }

    /// Shows `visit` each value whose glob may match `name`, once.
    #[inline]
    pub(super) fn search<'a>(&'a self, name: &[u8], visit: &mut impl FnMut(&'a T)) {
        self.enter(name, false, &mut None, visit);
    }

    /// A star behind another can be reached many times. The first time leaves it the most of the name,
    /// so `tried` skips the others.
    fn enter<'a>(
        &'a self,
        name: &[u8],
        is_behind_star: bool,
        tried: &mut Option<HashSet<*const Self>>,
        visit: &mut impl FnMut(&'a T),
    ) {
        if name.len() < self.prefix.len() || !self.prefix.iter().zip(name).all(|(own, byte)| own == byte) {
            return;
        }
        let name = &name[self.prefix.len()..];
        for (index, (edge, child)) in self.edges.iter().enumerate() {
            match (edge, name) {
                (None, []) => child.for_each(visit),
                (Some(Element::Star), _)
                    if !is_behind_star || tried.get_or_insert_default().insert(Arc::as_ptr(child)) =>
                {
                    match (&*child.prefix, &child.edges[..]) {
                        ([], [(None, ends)]) => ends.for_each(visit),
                        ([first, ..], _) => memchr::memchr_iter(*first, name)
                            .for_each(|start| child.enter(&name[start..], true, tried, visit)),
                        _ => (0..=name.len()).for_each(|start| child.enter(&name[start..], true, tried, visit)),
                    }
                }
                (Some(Element::Set(set)), [byte, rest @ ..])
                    if set[usize::from(byte / 128)] >> (byte % 128) & 1 != 0 =>
                {
                    child.enter(rest, is_behind_star, tried, visit)
                }
                (Some(Element::Byte(_)), [byte, rest @ ..]) => {
                    let (bytes, wanted) = (&self.edges[index..], Some(Element::Byte(*byte)));
                    if let Ok(found) = bytes.binary_search_by(|own| own.0.cmp(&wanted)) {
                        bytes[found].1.enter(rest, is_behind_star, tried, visit);
                    }
                    return;
                }
                (Some(Element::Byte(_)), []) => return,
                _ => {}
            }
        }
    }
}

#[cfg(all(test, not(tmq_loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_search_finds_each_matching_glob_once_and_no_other() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut text = |alphabet: &[u8], most| -> Vec<u8> {
            (0..random.usize(1..most)).map(|_| alphabet[random.usize(..alphabet.len())]).collect()
        };
        let (mut root, mut globs, mut matched) = (None, Vec::new(), 0);
        for serial in 0..3000 {
            globs.push((serial, text(b"aabb**?[]^-\\", 8)));
            root = Node::with(root.as_ref(), &key(&globs[globs.len() - 1].1, serial), Some(&serial));
            if serial % 3 == 0 {
                let (serial, glob) = globs.remove(serial as usize * 7 % globs.len());
                root = Node::with(root.as_ref(), &key(&glob, serial), None);
            }
            let (name, mut found) = (text(b"aabb*]\\", 8), Vec::new());
            root.iter().for_each(|root| root.search(&name, &mut |&serial| found.push(serial)));
            found.sort_unstable();
            let expected: Vec<_> = globs.iter().filter(|(_, glob)| glob::matches(glob, &name)).map(|it| it.0).collect();
            assert_eq!(found, expected, "{}", name.escape_ascii());
            matched += found.len();
        }
        assert!(matched > 10_000);
        assert!(
            globs
                .iter()
                .fold(root, |root, (serial, glob)| Node::with(root.as_ref(), &key(glob, *serial), None))
                .is_none()
        );
    }

    #[test]
    fn globs_past_the_depth_limits_are_still_found() {
        for (glob, len) in [("a", MAX_ELEMENTS), ("?", MAX_WILDCARDS), ("*a", MAX_WILDCARDS / 2)] {
            for len in [len - 1, len, len + 1, 10 * len] {
                let (root, mut found) = (Node::with(None, &key(glob.repeat(len).as_bytes(), 1), Some(&())).unwrap(), 0);
                root.search(&vec![b'a'; len], &mut |()| found += 1);
                assert_eq!(found, 1, "{len} times {glob}");
            }
        }
    }
}
