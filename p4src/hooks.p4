// Finds the hooks that a user has filled. Each is a file beside this one, and a hook without a file
// adds nothing to the program. docs/own-p4.md says what each file declares.

#if __has_include("custom_types.p4")
#define WITH_CUSTOM_TYPES 1
#endif
#if __has_include("custom_link_parser.p4")
#define WITH_CUSTOM_LINK_PARSER 1
#endif
#if __has_include("custom_parser.p4")
#define WITH_CUSTOM_PARSER 1
#endif
#if __has_include("custom_steer.p4")
#define WITH_CUSTOM_STEER 1
#endif
#if __has_include("custom_ingress.p4")
#define WITH_CUSTOM_INGRESS 1
#endif
#if __has_include("custom_egress.p4")
#define WITH_CUSTOM_EGRESS 1
#endif
