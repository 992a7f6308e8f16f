// The GStreamer plugin `rillet`. docs/gstreamer.md is the guide.
#include "elements.h"

#include <rillet.h>

#define PACKAGE "rillet"
#define VERSION G_STRINGIFY(RILLET_VERSION_MAJOR) "." G_STRINGIFY(RILLET_VERSION_MINOR) "." G_STRINGIFY(RILLET_VERSION_PATCH)

GST_DEBUG_CATEGORY(gst_rillet_debug);

static gboolean plugin_init(GstPlugin *plugin) {
    GST_DEBUG_CATEGORY_INIT(gst_rillet_debug, "rillet", 0, "generative video models");
    return gst_element_register(plugin, "rilletsrc", GST_RANK_NONE, gst_rillet_src_get_type()) &&
           gst_element_register(plugin, "rilletfilter", GST_RANK_NONE, gst_rillet_filter_get_type());
}

GST_PLUGIN_DEFINE(GST_VERSION_MAJOR, GST_VERSION_MINOR, rillet, "Generative video models", plugin_init, VERSION, "Apache 2.0", PACKAGE,
                  PACKAGE)
